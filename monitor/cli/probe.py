"""`ckptmon probe`."""

from dataclasses import asdict
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from monitor.cli import options
from monitor.cli.output import figure, print_json, print_table, progress_bar, say, shape_text
from monitor.util.text import counted

if TYPE_CHECKING:
    from monitor.gates.probe.report import MovedText, ProbeReport

_TEXT_WIDTH = 120


class IdDtype(StrEnum):
    INT64 = "int64"
    INT32 = "int32"


class Padding(StrEnum):
    NONE = "none"
    LONGEST = "longest"
    MAX_LENGTH = "max_length"


class Truncation(StrEnum):
    NONE = "none"
    LONGEST_FIRST = "longest_first"
    ONLY_FIRST = "only_first"
    ONLY_SECOND = "only_second"


def probe(
    old: Annotated[str, typer.Argument(help="The earlier Hugging Face checkpoint: its folder or hf://owner/name.")],
    new: Annotated[str, typer.Argument(help="The later one.")],
    texts: Annotated[str, typer.Option(metavar="FILE", help="A text or pair to a line: .txt, .tsv, .csv or .jsonl.")],
    tokenizer: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="A tokenizer to use in place of the checkpoint's.")
    ] = None,
    device: Annotated[str, typer.Option(help="The PyTorch device to run on.")] = "cpu",
    id_dtype: Annotated[IdDtype, typer.Option(help="The dtype of ids and masks.")] = IdDtype.INT64,
    batch_size: Annotated[int, typer.Option(min=1, help="Texts in a batch.")] = 32,
    max_length: Annotated[int, typer.Option(min=1, help="Tokens to truncate or pad to.")] = 512,
    padding: Annotated[Padding, typer.Option(help="What to pad a batch to.")] = Padding.LONGEST,
    truncation: Annotated[Truncation, typer.Option(help="Which text to shorten.")] = Truncation.LONGEST_FIRST,
    token_type_ids: Annotated[bool, typer.Option("--token-type-ids", help="Add token type ids to batches.")] = False,
    special_tokens_mask: Annotated[
        bool, typer.Option("--special-tokens-mask", help="Add the mask of special tokens to batches.")
    ] = False,
    max_changed: Annotated[
        float, typer.Option(min=0, max=1, help="Fail when a larger share of top predictions changed.")
    ] = 0.05,
    max_kl: Annotated[float, typer.Option(min=0, help="Fail when the mean KL divergence is larger.")] = 0.05,
    max_relative_change: Annotated[
        float, typer.Option(min=0, help="For encoders and regressors: fail when outputs moved by more.")
    ] = 0.1,
    show_batch: Annotated[bool, typer.Option("--show-batch", help="Describe the first batch too.")] = False,
    as_json: options.Json = False,
) -> None:
    """Did a model's behaviour change? Exits with 0 if within the limits, 1 if not, 2 on trouble."""
    from monitor.gates import probe as gate
    from monitor.gates.settings import ProbeSettings, settings_from

    settings = settings_from(
        ProbeSettings,
        texts=texts,
        tokenizer=tokenizer,
        device=device,
        id_dtype=id_dtype.value,
        batch_size=batch_size,
        max_length=max_length,
        padding=padding.value,
        truncation=truncation.value,
        token_type_ids=token_type_ids,
        special_tokens_mask=special_tokens_mask,
        max_changed=max_changed,
        max_kl=max_kl,
        max_relative_change=max_relative_change,
    )
    with progress_bar("Probing") as progress:
        report = gate.probe(old, new, settings, progress, show_batch=show_batch)
    if as_json:
        print_json(asdict(report))
    else:
        _print_report(report)
    raise typer.Exit(int(not report.passed))


def _print_report(report: "ProbeReport") -> None:
    if report.batch:
        print_table(
            ("First batch", ">Shape", "Dtype", "Device", ">Bytes", "First values"),
            (
                (
                    t.name,
                    shape_text(t.shape),
                    t.dtype,
                    t.device,
                    figure(t.size_bytes),
                    " ".join(map(str, t.first_values)),
                )
                for t in report.batch
            ),
        )
        say()
    if report.moved_most:
        headers = (
            (">Line", "Moved most", ">KL", "Old", "New") if report.predictions else (">Line", "Moved most", ">Relative")
        )
        print_table(headers, (_row(text)[: len(headers)] for text in report.moved_most))
        say()
    for note in report.notes:
        say(f"Note: {note}", "dim")
    cosine = "-" if report.cosine_similarity is None else f"{report.cosine_similarity:.6f}"
    say(
        f"{counted(report.texts, 'text')}, {report.task}: max difference {figure(report.max_abs_diff)}, cosine {cosine}"
    )
    say(f"{'PASSED' if report.passed else 'FAILED'}: {report.summary}", "bold")


def _row(moved: "MovedText") -> tuple[str, ...]:
    text = moved.text if moved.text_pair is None else f"{moved.text} | {moved.text_pair}"
    size = moved.relative_change if moved.kl_divergence is None else moved.kl_divergence
    return (
        str(moved.line),
        text if len(text) <= _TEXT_WIDTH else f"{text[: _TEXT_WIDTH - 3]}...",
        "NaN/inf" if moved.nonfinite_outputs else figure(size),
        moved.old_prediction or "-",
        moved.new_prediction or "-",
    )
