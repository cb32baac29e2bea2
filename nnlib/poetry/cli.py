"""The command `nnlib-poet`."""

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from nnlib._utils.compression import open_input
from nnlib._utils.text_files import iter_text
from nnlib.datasets import song_ci
from nnlib.poetry.poet import TEMPERATURE, start_writing, to_poet
from nnlib.poetry.report import MAX_TEXT_LENGTH, check_poems
from nnlib.poetry.training import train_poet
from nnlib.poetry.tunes import Tune, load_catalog

_WRITING_OPTIONS = ["count", "start", "acrostic", "template", "theme", "temperature", "free", "rhyme"]


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description="Write Song ci and regulated shi, or check their tones and rhymes.")
    parser.add_argument("tune", nargs="?", help="any name of a tune, such as 蝶恋花, or 五绝, 七绝, 五律 or 七律")
    parser.add_argument("--model", type=Path, metavar="DIR", help="a trained model (default: the bundled one)")
    parser.add_argument("--count", type=int, default=1, metavar="N", help="the number of poems")
    parser.add_argument("--seed", type=int, metavar="N", help="default: new poems each time")
    parser.add_argument("--start", default="", metavar="WORDS", help="the opening words")
    parser.add_argument("--acrostic", default="", metavar="WORDS", help="the first character of each line")
    parser.add_argument(
        "--template", default="", metavar="TEXT", help="a poem or its file, with _ for characters to write"
    )
    parser.add_argument("--theme", default="", metavar="WORDS", help="what the poem should be about")
    parser.add_argument("--rhyme", choices=["classical", "modern"], default="classical", help="default: classical")
    parser.add_argument("--variant", type=int, metavar="N", help="the tune's form, as TUNE --list-tunes numbers them")
    parser.add_argument("--temperature", type=float, default=TEMPERATURE, metavar="X", help=f"default: {TEMPERATURE}")
    parser.add_argument("--free", action="store_true", help="leave the form and the rhyme to the model")
    parser.add_argument("--json", action="store_true", help="print one JSON object on a line for each poem")
    parser.add_argument("--encoding", default="utf-8", metavar="E", help="of the input file (default: utf-8)")
    parser.add_argument("--out", type=Path, metavar="DIR", help="the output directory of --fine-tune")
    actions = parser.add_mutually_exclusive_group()
    actions.add_argument("--list-tunes", action="store_true", help="list the tunes, or the forms of TUNE")
    actions.add_argument("--check", type=Path, metavar="FILE", help="mark the tone and rhyme errors of your poems")
    actions.add_argument("--fine-tune", type=Path, metavar="FILE", help="adapt the model to your poems")
    return parser


def _read_text(path: Path, encoding: str) -> str:
    """Return the text of the file at `path`. Stop reading once the length exceeds `MAX_TEXT_LENGTH`."""
    text = ""
    with open_input(path) as file:
        for chunk in iter_text(file, encoding, "strict"):
            if len(text := text + chunk) > MAX_TEXT_LENGTH:
                break
    return text


def _print_forms(tune: Tune) -> None:
    for number, (form, count) in enumerate(zip(tune.forms, tune.poem_counts, strict=True), 1):
        clauses = zip(form.clause_ends, form.lengths, form.marks, strict=True)
        pattern = "".join(form.tones[end + 1 - length : end + 1] + mark for end, length, mark in clauses)
        print(number, form.name, f"{len(form.tones)} characters", f"{count} poems", pattern, sep="\t")


def _list_tunes(args: argparse.Namespace) -> None:
    catalog = to_poet(args.model).get_catalog(args.rhyme) if args.model or args.rhyme == "modern" else load_catalog()
    if args.tune:
        _print_forms(catalog.find_tune(args.tune))
        return
    for name, tune in catalog.tunes.items():
        aliases = [
            alias for alias, other in catalog.other_names.items() if other == name and alias not in catalog.tunes
        ]
        length = len(tune.select_forms()[0].tones)
        print(name, f"{length} characters", f"{sum(tune.poem_counts)} poems", " ".join(aliases), sep="\t")


def _check_file(args: argparse.Namespace) -> int:
    reports = check_poems(_read_text(args.check, args.encoding), args.tune, variant=args.variant)
    for index, report in enumerate(reports):
        record = report._asdict() | {"violations": [violation._asdict() for violation in report.violations]}
        separator = "\n" if index else ""
        print(json.dumps(record, ensure_ascii=False) if args.json else f"{separator}{report}")
    return int(any(report.violations for report in reports))


def _print_poems(args: argparse.Namespace) -> None:
    options = {name: getattr(args, name) for name in _WRITING_OPTIONS}
    # Poems contain no ASCII letters or digits, so such an `args.template` is a file path.
    if any(character.isascii() and character.isalnum() for character in args.template):
        options["template"] = _read_text(Path(args.template), args.encoding)
    name, poems = start_writing(args.tune, variant=args.variant, seed=args.seed, model=args.model, **options)
    has_user_text = args.start or args.acrostic or args.template
    is_checked = has_user_text and args.rhyme == "classical" and not args.free and not args.model
    for index, text in enumerate(poems):
        separator = "\n" if index else ""
        record = json.dumps({"tune": name, "text": text}, ensure_ascii=False)
        print(record if args.json else f"{separator}{name}\n{text}", flush=True)
        for violation in check_poems(text, name, variant=args.variant)[0].violations if is_checked else ():
            print(f"Your text breaks the form: {violation.message}.", file=sys.stderr)


def _run_action(args: argparse.Namespace) -> int:
    if args.check:
        return _check_file(args)
    if args.list_tunes:
        _list_tunes(args)
    elif args.fine_tune:
        poems = song_ci(args.fine_tune, encoding=args.encoding)
        log = partial(print, flush=True)
        loss = train_poet(poems, args.out, fine_tune=True, base=args.model, seed=args.seed or 0, log=log)
        print(f"test loss {loss:.4f} nats a character")
    else:
        _print_poems(args)
    return 0


def run_command(arguments: Sequence[str] | None = None) -> int:
    """Run the command `nnlib-poet`.

    Parameters
    ----------
    arguments : list of str, optional
        The command-line arguments. The default is `sys.argv[1:]`.

    Returns
    -------
    int
        The exit status: 0 on success, or 1 if the input is invalid or `--check` reports a violation.

    Examples
    --------
    >>> run_command(["五绝", "--list-tunes"])
    1...五绝 仄起仄收...
    0
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    parser = _build_parser()
    args = parser.parse_args(arguments)
    if args.list_tunes or args.check or args.fine_tune:
        ignored = [name for name in _WRITING_OPTIONS if getattr(args, name) != parser.get_default(name)]
        if ignored and not (args.list_tunes and ignored == ["rhyme"]):
            parser.error(f"--{ignored[0]} applies only to writing poems")
    elif not args.tune:
        parser.error("name a tune, such as 蝶恋花. --list-tunes shows all")
    if bool(args.fine_tune) != bool(args.out):
        parser.error("--fine-tune and --out go together")
    try:
        status = _run_action(args)
        sys.stdout.flush()
    except BrokenPipeError:  # the reading process, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, ValueError, ImportError, FloatingPointError) as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return status
