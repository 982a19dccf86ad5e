"""`ckptmon upstream-preview`."""

from monitor.cli import options, reporting
from monitor.errors import UserError


def upstream_preview(
    site: reporting.Site = None,
    config: options.Config = None,
    db: options.Db = None,
    state_dir: options.StateDir = None,
) -> None:
    """Print what a new upstream would be sent, one batch of JSON a line. It sends nothing."""
    import time

    from monitor.config.loading import load
    from monitor.daemon.upstream.preview import batches_of_history
    from monitor.reports.lookup import streams_at

    settings = load(config, {"db": db, "state_dir": state_dir})
    with reporting.opened(config, db, state_dir) as database, database.reading() as connection:
        names = sorted({row.site for row in streams_at(connection, site)})
        if len(names) > 1:
            raise UserError(f"this history has {len(names)} sites; choose one with --site.")
        for batch in batches_of_history(connection, names[0], settings, time.time()) if names else ():
            print(batch.model_dump_json(exclude_defaults=True))
