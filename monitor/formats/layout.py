"""Which files of a folder make up which checkpoints, judged by their names and times alone."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

_SUFFIX = re.compile(
    r"(?:\.weights|\.ckpt|\.pth|\.pt)?\.(?:safetensors|pth\.tar|pt\.tar|pt|pth|bin|ckpt|npz|npy|onnx|keras|h5|hdf5|gguf)$",
    re.IGNORECASE,
)
_INDEX = re.compile(r"(.+)\.(safetensors|bin|pt|pth)\.index(\.\w+)?\.json$", re.IGNORECASE)
_SHARD = re.compile(r"(.+?)[-_.]\d+-of-\d+\.(safetensors|bin|pt|pth|gguf)$", re.IGNORECASE)
_NOT_WEIGHTS = re.compile(
    r"(?<![a-z])(?:optimi[sz]ers?|optim|opt_states?|(?:lr_?)?scheduler|(?:grad_?)?scaler|rng|random_states?"
    r"|training_args|trainer_state|sampler|data_?loader|tokenizer|custom_checkpoint|extra_state|replay_buffer)(?![a-z])",
    re.IGNORECASE,
)
# The same words, where they describe a model: model_with_optimizer, optimizer=adam.
_DESCRIBES = re.compile(
    r"(?<![a-z])(?:with|and|no|without|wo)[-_ ]opt|(?:optim[a-z]*|scheduler|sampler)(?:=|[-_](?:adam|sgd|cos|lin))",
    re.IGNORECASE,
)
DCP_INDEX = ".metadata"
TRAINING_STATE = "optimizer, scheduler or other training state"

# Names that libraries give to a folder's one model, the preferred first.
STANDARD_STEMS = ("model", "pytorch_model", "adapter_model", "diffusion_pytorch_model", "tf_model")


@dataclass(frozen=True, slots=True)
class Entry:
    """One checkpoint in a folder."""

    name: str
    """The file to open. For shards it is the index, which may not be there yet."""
    stem: str
    members: tuple[str, ...]
    multipart: bool = False

    @property
    def owns_folder(self) -> bool:
        """Whether libraries load it by its folder's name."""
        if self.stem == "model":
            return self.multipart or self.name.lower().endswith(".safetensors")
        return self.stem in STANDARD_STEMS


def stem_of(name: str) -> str | None:
    """A checkpoint file's name without its extension. None for other files."""
    found = _SUFFIX.search(name)
    return name[: found.start()] if found else None


def may_be_part(name: str) -> bool:
    return bool(_SUFFIX.search(name) or _INDEX.match(name)) or name == DCP_INDEX or _is_data(name)


def _is_data(name: str) -> bool:
    return name.endswith((".distcp", ".data", ".onnx_data"))


def is_training_state(stem: str) -> bool:
    return bool(_NOT_WEIGHTS.search(stem)) and not _DESCRIBES.search(stem)


def arrange(modified: Mapping[str, int]) -> tuple[list[Entry], dict[str, str]]:
    """From each file's name and modification time: the checkpoints, and why each other file is none."""
    entries: list[Entry] = []
    skipped: dict[str, str] = {}
    sets: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    indexes: dict[tuple[str, str], str] = {}
    for name in sorted(modified):
        if found := _INDEX.match(name):
            indexes[found[1] + (found[3] or ""), found[2]] = name
        elif found := _SHARD.match(name):
            sets[found[1], found[2]].append(name)
        elif (stem := stem_of(name)) is not None:
            data = [part for part in (f"{name}.data", f"{name}_data", f"{stem}.data") if part in modified]
            entries.append(Entry(name, stem, (name, *data)))
        else:
            skipped[name] = "not a checkpoint's file name"
    for stem, suffix in sorted(sets.keys() | indexes.keys()):
        index, shards = indexes.get((stem, suffix)), sets[stem, suffix]
        if index and not shards and (single := f"{stem}.{suffix}") in modified:
            skipped[index] = f"a stale index; {single} has replaced its shards"
            continue
        if index and not shards:
            # Shards with names of their own: only the index can say which, so all of its type count.
            shards = [entry.name for entry in entries if entry.name.endswith(f".{suffix}") and not entry.multipart]
            shards = [name for name in shards if not is_training_state(name)]
            entries = [entry for entry in entries if entry.name not in shards]
        if suffix.lower() == "gguf":  # its first part is its index
            entries.append(Entry(shards[0], stem, tuple(shards), multipart=True))
            continue
        members = (*([index] if index else []), *shards)
        entries.append(Entry(index or f"{stem}.{suffix}.index.json", stem, members, multipart=True))
    if chunks := [name for name in skipped if name.endswith(".distcp")]:
        members = (*([DCP_INDEX] if DCP_INDEX in modified else []), *chunks)
        entries.append(Entry(DCP_INDEX, "model", members, multipart=True))

    chosen = _one_per_model(entries, modified)
    for entry in entries:
        reason = TRAINING_STATE if is_training_state(entry.stem) else None
        if reason is None and entry.owns_folder and entry is not chosen:
            reason = f"another form of the model in {chosen.name}" if chosen else None
        for name in entry.members:
            if reason:
                skipped[name] = reason
            else:
                skipped.pop(name, None)
    return [entry for entry in entries if entry.members[0] not in skipped], skipped


def _one_per_model(entries: list[Entry], modified: Mapping[str, int]) -> Entry | None:
    def preference(entry: Entry) -> tuple[bool, int, int]:
        newest = max(modified[name] for name in entry.members)
        return ".safetensors" not in entry.name, STANDARD_STEMS.index(entry.stem), -newest

    return min((entry for entry in entries if entry.owns_folder), key=preference, default=None)
