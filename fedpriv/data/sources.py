"""From `data.source` to tables: built-in names, Hub ids, files and folders."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from fedpriv.data import demo
from fedpriv.data.tables import SUFFIXES, Table, from_arrow, listed, read_table
from fedpriv.errors import FedprivError
from fedpriv.experiment.settings import Data
from fedpriv.experiment.validation import similar_path

HUB_IDS = {"imdb": "stanfordnlp/imdb", "ag_news": "fancyzhx/ag_news"}
_SPLIT_FILE = re.compile(r"(train|test|validation)(-\d+-of-\d+.*)?", re.IGNORECASE)


@dataclass(frozen=True)
class Source:
    train: list[Table]
    test: list[Table] = field(default_factory=list)
    one_file_per_client: bool = False
    notes: list[str] = field(default_factory=list)


def text_columns(data: Data) -> list[str]:
    return [data.text] if isinstance(data.text, str) else data.text


def read_file(
    data: Data, path: Path, wanted: Sequence[str], prefix: str = "data.", *, strict: bool = True
) -> Table:
    """A fault names the setting that mends it, after `prefix`: data.sheet, or --sheet."""
    options = data.model_dump(include={"columns", "encoding", "delimiter", "sheet"})
    try:
        return read_table(path, wanted=wanted, strict=strict, **options)
    except FedprivError as error:
        message = re.sub(f"`({'|'.join(options)})`", rf"{prefix}\1", str(error))
        named = {data.person: "person", data.label: "label"}
        for name, key in (named | dict.fromkeys(text_columns(data), "text")).items():
            message = message.replace(f"no column {name!r}", f"no column {name!r} ({prefix}{key})")
        raise FedprivError(message) from None


def read_source(data: Data, wanted: Sequence[str], *, as_files: bool = False) -> Source:
    """With `as_files`, files called train and test are clients like any others."""
    name = data.built_in
    if name == "demo":
        train = demo.demo_table("train", max(demo.TRAIN_ROWS, data.train_rows or 0))
        return Source([train], [demo.demo_table("test", max(demo.TEST_ROWS, data.test_rows or 0))])
    path = Path(data.source).expanduser()
    if name:
        if not (copies := os.environ.get("FEDPRIV_DATA")):
            return _from_hub(HUB_IDS[name], data.label)
        path = Path(copies, name).expanduser()
        if not path.is_dir():
            raise FedprivError(f"There is no folder {path}. Correct FEDPRIV_DATA, or unset it.")
    if path.is_dir():
        return _from_folder(data, path, wanted, as_files)
    could_be_hub_id = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(:.+)?", data.source)
    if path.exists() or path.suffix.lower() in SUFFIXES or not could_be_hub_id:
        return Source([read_file(data, path, wanted)])
    return _from_hub(data.source, data.label)


def file_times(data: Data) -> dict[str, str]:
    """When each of the user's files was written. Unlike a digest or a size, that shows no row."""
    times = {}
    for name in filter(None, [None if data.built_in else data.source, data.public_test]):
        source = Path(name).expanduser()
        for file in source.iterdir() if source.is_dir() else [source]:
            if file.is_file() and (file == source or file.suffix.lower() in SUFFIXES):
                written = datetime.fromtimestamp(file.stat().st_mtime, UTC)
                times[str(file)] = f"{written:%Y-%m-%dT%H:%M:%S.%fZ}"
    return times


def _from_folder(data: Data, folder: Path, wanted: Sequence[str], as_files: bool) -> Source:
    # Hidden files and Office's lock files are not the user's.
    entries = sorted(p for p in folder.iterdir() if not p.name.startswith((".", "~$")))
    if data.public_test is not None:
        entries = [p for p in entries if p.resolve() != Path(data.public_test).resolve()]
    files = [p for p in entries if p.is_file() and p.suffix.lower() in SUFFIXES]
    if not files:
        if (folder / "data").is_dir():  # The layout of a data set cloned from the Hub.
            return _from_folder(data, folder / "data", wanted, as_files)
        raise FedprivError(f"{folder} holds no file that ends in {', '.join(SUFFIXES)}.")

    splits: dict[str, list[Path]] = {}
    for path in files:
        if not as_files and (match := _SPLIT_FILE.fullmatch(path.stem)):
            splits.setdefault(match[1].lower(), []).append(path)
    train, test = files, []
    if "train" in splits:
        train, test = splits["train"], splits.get("test") or splits.get("validation", [])
    stems = [re.sub(r"\s", "", path.stem).casefold() for path in train]
    if len(set(stems)) < len(stems):
        twins = [p.name for p, stem in zip(train, stems, strict=True) if stems.count(stem) > 1]
        raise FedprivError(
            f"{folder} holds {listed(twins)}. If they have the same rows, those would be trained "
            "on twice, at twice the cost in privacy. Remove or rename one."
        )
    unread = sorted({path.name for path in entries} - {path.name for path in (*train, *test)})
    return Source(
        [read_file(data, path, wanted) for path in train],
        [read_file(data, path, wanted) for path in test],
        one_file_per_client="train" not in splits,
        notes=[f"{folder}: not read: {listed(unread)}."] if unread else [],
    )


def _from_hub(name: str, label: str) -> Source:
    import datasets

    repository, _, configuration = name.partition(":")
    try:
        splits = datasets.load_dataset(repository, configuration or None)
    except Exception as error:  # The Hub's client has many kinds of its own.
        advice = similar_path(name) or ' For a data set with several, write "ID:CONFIGURATION".'
        if name in HUB_IDS.values():
            advice = " With no Hub, imdb and ag_news are read from folders under $FEDPRIV_DATA."
        raise FedprivError(
            f"data.source: {name} is not a file or folder, and the Hub did not supply it "
            f"({error}).{advice}"
        ) from error
    if "train" not in splits:
        raise FedprivError(f"{name} has no train split, only {listed(list(splits))}.")
    train, *tests = (
        from_arrow(Path(f"{name} ({split})"), splits[split].data.table)
        for split in ("train", "test", "validation")
        if split in splits
    )
    # Benchmarks often keep their test labels back.
    usable = [table for table in tests if not table.has(label) or any(table.column(label))]
    return Source([train], usable[:1])
