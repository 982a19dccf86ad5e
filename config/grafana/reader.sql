-- A role for Grafana, which lets any viewer send any query. It can read the views and nothing else.
-- Run this in ckptmon's database after the daemon's first start, then set a password: \password ckptmon_reader
CREATE ROLE ckptmon_reader LOGIN;
ALTER ROLE ckptmon_reader SET statement_timeout = '30s';
GRANT SELECT ON checkpoint_history, diff_history, tensor_history, finding_history, round_history, client_history,
    gate_history TO ckptmon_reader;
