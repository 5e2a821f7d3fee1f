"""What the kit's two scripts share. Importing it checks that the kit can run."""

import importlib.util
import logging
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

KIT = Path(__file__).resolve().parent


def stop(message: object, status: int = 2) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(status)


if sys.version_info < (3, 11):  # noqa: UP036 (the kit is downloaded, so no installer has checked this)
    stop("The kit needs Python 3.11 or newer.")
_NEEDED = "filelock", "jiter", "msgspec", "numpy", "packaging", "PIL", "psutil", "regex", "ruamel", "yaml"
for _module in _NEEDED:
    if importlib.util.find_spec(_module) is None:
        stop(f'The package {_module} is missing. Run: pip install -r "{KIT / "requirements.txt"}"')
if not (KIT / "mumu_scoring").is_dir():  # In MUMU's repository, the shared code lies beside the kit.
    sys.path += [str(KIT.parent / "scoring_program"), str(KIT.parent / "ingestion_program")]

from mumu_scoring.common.codabench_worker import storage_name  # noqa: E402
from mumu_scoring.common.errors import MumuError, explain_fault, machine_fault  # noqa: E402
from mumu_scoring.common.images import ID_LIST, find_images  # noqa: E402
from mumu_scoring.common.textfiles import read_text  # noqa: E402
from mumu_scoring.rules import Rules, load_rules  # noqa: E402


def competition_rules() -> Rules:
    """The rules that came with this kit. In MUMU's repository there are none, and the defaults apply."""
    return load_rules(KIT / "rules.yaml" if (KIT / "rules.yaml").is_file() else None)


def read_ids(path: Path) -> list[str]:
    return [line for line in read_text(path).split("\n") if line.strip()]


def phase_ids(phase: str) -> list[str]:
    lists = {path.stem: path for path in sorted((KIT / "image_ids").glob("*.txt"))}
    if storage_name(phase) not in lists:
        raise MumuError(f'This kit has no ids for "{phase}". It has: {", ".join(lists) or "none"}.')
    return read_ids(lists[storage_name(phase)])


def images_of(folder: Path) -> dict[str, Path]:
    """The images of one download, which must be complete if it has an id list."""
    inner = sorted(str(path.parent) for path in folder.glob(f"*/{ID_LIST}"))
    if len(inner) > 1 and not (folder / ID_LIST).is_file():
        raise MumuError(f"{folder} holds several splits. Name one: {', '.join(inner)}.")
    images = find_images(folder)
    if not (folder / ID_LIST).is_file():
        return images
    ids = read_ids(folder / ID_LIST)
    if missing := [name for name in ids if name not in images or not images[name].is_file()]:
        raise MumuError(f'{folder} lacks {len(missing)} image(s), such as "{missing[0]}". Download it again.')
    return {name: images[name] for name in ids}


def run(main: Callable[[], int]) -> NoReturn:
    """Exit with 0 for a valid submission, 1 for an invalid one and 2 for any other fault."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    notices = logging.getLogger("mumu_scoring")
    notices.setLevel(logging.INFO)
    notices.addHandler(logging.StreamHandler())
    notices.propagate = False
    try:
        sys.exit(main())
    except Exception as error:
        if not (isinstance(error, MumuError | OSError) or machine_fault(error)):
            traceback.print_exc()
        stop(explain_fault(error), getattr(error, "exit_status", MumuError.exit_status))
