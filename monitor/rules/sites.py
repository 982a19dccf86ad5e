"""Rules that a server raises about the sites that upload to it."""

from pydantic import Field

from monitor.rules.rule import Rule, RuleSettings


class SilenceSettings(RuleSettings):
    minutes: float = Field(10, gt=0, description="For how long a site must have made no call.")


SITE_SILENT = Rule(
    name="site_silent",
    settings=SilenceSettings,
    summary="A site has stopped uploading",
    raised_when="A site with a valid token has not called its [server](sites.md) for ten minutes",
    runbook="""
        The server knows nothing of this site's runs since its last call. Ask the site whether its daemon runs: its log
        has `upload_failed` with the cause, and it sends everything once it gets through. Revoke the token of a site
        that has left for good.
        """,
)

GLOBAL_MODEL_DIFFERS = Rule(
    name="global_model_differs",
    settings=RuleSettings,
    scope="federation",
    summary="Two sites disagree about a global model",
    raised_when="Sites send [a server](sites.md) different weights as the global model of one round",
    runbook="""
        One of the two sites has a damaged or converted copy, numbers its rounds differently, or was given another
        model than the rest. Compare `fingerprint` in `checkpoint_history` across the sites to see which stands alone.
        The server keeps the model that came first, so a round that was redone needs a new `federation.name`.
        """,
)
