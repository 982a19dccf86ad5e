"""Files whose names suggest something other than a model, and what their content says."""

from collections.abc import Callable

from monitor.formats import layout
from monitor.formats.claims import Claim, Folder
from monitor.formats.opening import holds_weights


def not_weights(
    folder: Folder, claims: list[Claim], doubt_about: Callable[[Claim], str | None], is_watched: Callable[[Claim], bool]
) -> dict[str, str]:
    """By entry, why claims are no checkpoints. A doubtful name is overruled if the content shows a model."""
    doubts = {claim.entry: doubt for claim in claims if not claim.unread and (doubt := doubt_about(claim))}
    beside_model = len(doubts) < len(claims)
    unsure = [
        claim.entry
        for claim in claims
        if claim.entry in doubts and claim.entry in folder.files
        if not (beside_model and layout.is_plainly_training_state(claim.stem)) and is_watched(claim)
    ]
    for name in unsure:  # first all, so that a file that is cut short gets the answer of a later one in its series
        folder.ask_series(name, holds_weights)
    for name in unsure:
        if folder.ask_series(name, holds_weights):
            del doubts[name]
    return doubts
