"""`mumu data import`: one command for each source format."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from mumu.commands.options import RulesFile
from mumu.console import note, say, show_progress
from mumu_scoring.common.errors import MumuError

if TYPE_CHECKING:
    from mumu_data.importers.image_folder import ImageFolder
    from mumu_data.importers.source import Report, Source
    from mumu_scoring.common.progress import Progress
    from mumu_scoring.rules import Rules

Images = Annotated[Path, typer.Option(help="The folder of images, which is linked and not copied.")]
Out = Annotated[Path | None, typer.Option(help="The split to write. Default: outputs/sources/NAME")]
Name = Annotated[str | None, typer.Option(help="The source's name in the data card. Default: the format's.")]
Licence = Annotated[str | None, typer.Option("--licence", "--license", help="Its credit and terms.")]
MappingFile = Annotated[
    Path | None, typer.Option("--mapping", help="Your edit of a `mumu data mappings` file.")
]
Instances = Annotated[Path, typer.Option(help="The JSON file of boxes.")]


@dataclass(frozen=True)
class _Job:
    report: "Report"
    images: "ImageFolder"
    rules: "Rules"
    progress: "Progress"


def say_problems(problems: Mapping[str, int], listed_in: Path) -> None:
    if problems:
        note(f"Warning: {listed_in} lists each of these:")
    for kind, count in problems.items():
        note(f"{count:>10,}  {kind}")


def _import(
    read: Callable[[_Job], "Source"],
    images: Path,
    out: Path | None,
    name: str,
    licence: str | None,
    rules_file: Path | None = None,
) -> None:
    from mumu_data.importers.image_folder import ImageFolder
    from mumu_data.importers.writer import PROBLEMS_FILE, write_import
    from mumu_scoring.rules import load_rules

    if not re.fullmatch(r"\w[\w .-]*", name):
        raise MumuError(f'The name "{name}" may hold only letters, digits, spaces and . _ -')
    folder, rules, out = ImageFolder(images), load_rules(rules_file), out or Path("outputs/sources", name)
    with show_progress() as progress:

        def read_named(report: "Report") -> "Source":
            source = read(_Job(report, folder, rules, progress))
            source.name, source.licence = name, licence or source.licence
            return source

        info = write_import(read_named, folder, out, rules, progress=progress)
    say(f"Wrote {out}: {', '.join(f'{count:,} {what}' for what, count in info.counts.items() if count)}.")
    say_problems(info.problems, out / PROBLEMS_FILE)


def coco(
    images: Images,
    instances: Annotated[Path | None, typer.Option(help="The JSON file of boxes.")] = None,
    captions: Annotated[Path | None, typer.Option(help="The JSON file of captions.")] = None,
    boxes_on: Annotated[
        Literal["stored", "upright"] | None,
        typer.Option(help="How photos with an EXIF rotation were labelled."),
    ] = None,
    mapping: MappingFile = None,
    out: Out = None,
    name: Name = None,
    licence: Licence = None,
) -> None:
    """COCO, and any data in its format."""
    from mumu_data.importers.coco import read_coco

    def read(job: _Job) -> "Source":
        return read_coco(
            job.report,
            instances=instances,
            captions=captions,
            mapping=mapping,
            box_grid=boxes_on,
            progress=job.progress,
        )

    _import(read, images, out, name or "coco", licence)


def coco_captions(
    images: Images,
    captions: Annotated[Path, typer.Option(help="Such as captions_train2017.json.")],
    out: Out = None,
    name: Name = None,
    licence: Licence = None,
) -> None:
    """COCO Captions."""
    coco(images, captions=captions, out=out, name=name or "coco-captions", licence=licence)


def _coco_kin(format_name: str) -> Callable[..., None]:
    def command(
        images: Images,
        instances: Instances,
        mapping: MappingFile = None,
        out: Out = None,
        name: Name = None,
        licence: Licence = None,
    ) -> None:
        from mumu_data.importers.coco import read_coco

        def read(job: _Job) -> "Source":
            return read_coco(
                job.report, instances=instances, name=format_name, mapping=mapping, progress=job.progress
            )

        _import(read, images, out, name or format_name, licence)

    return command


def visual_genome(
    images: Images,
    objects: Annotated[Path, typer.Option(help="objects.json")],
    image_data: Annotated[Path | None, typer.Option(help="image_data.json, to check the sizes.")] = None,
    min_count: Annotated[int, typer.Option(min=1, help="Leave out categories with fewer objects.")] = 1,
    out: Out = None,
    name: Name = None,
    licence: Licence = None,
) -> None:
    """Visual Genome's objects."""
    from mumu_data.importers.visual_genome import read_visual_genome

    def read(job: _Job) -> "Source":
        return read_visual_genome(job.report, objects, image_data, min_count, job.progress)

    _import(read, images, out, name or "visual-genome", licence)


def flickr30k(
    images: Images,
    captions: Annotated[Path, typer.Option(help="results_20130124.token or dataset_flickr30k.json")],
    out: Out = None,
    name: Name = None,
    licence: Licence = None,
) -> None:
    """Flickr30k."""
    from mumu_data.importers.captions import read_flickr30k

    _import(lambda job: read_flickr30k(job.report, captions), images, out, name or "flickr30k", licence)


def conceptual_captions(
    images: Images,
    captions: Annotated[Path, typer.Option(help="The TSV of captions and URLs.")],
    first_row: Annotated[
        int | None, typer.Option(min=0, help="For images named by row: the first row's number.")
    ] = None,
    out: Out = None,
    name: Name = None,
    licence: Licence = None,
) -> None:
    """Conceptual Captions, once downloaded."""
    from mumu_data.importers.captions import read_conceptual_captions

    def read(job: _Job) -> "Source":
        return read_conceptual_captions(job.report, captions, job.images, first_row)

    _import(read, images, out, name or "conceptual-captions", licence)


def _opinion_scores(format_name: str) -> Callable[..., None]:
    def command(
        images: Images,
        scores: Annotated[Path, typer.Option(help="The opinion scores.")],
        mapping: MappingFile = None,
        rules: RulesFile = None,
        out: Out = None,
        name: Name = None,
        licence: Licence = None,
    ) -> None:
        from mumu_data.importers.quality import koniq_scores, live_scores, scored_source

        def read(job: _Job) -> "Source":
            rows = koniq_scores(scores) if format_name == "koniq10k" else live_scores(scores, job.report)
            return scored_source(format_name, rows, job.rules, mapping)

        _import(read, images, out, name or format_name, licence, rules)

    return command


def spaq(
    images: Images,
    scores: Annotated[Path, typer.Option(help="MOS and Image attribute scores.xlsx")],
    scenes: Annotated[Path | None, typer.Option(help="Scene category labels.xlsx")] = None,
    mapping: MappingFile = None,
    rules: RulesFile = None,
    out: Out = None,
    name: Name = None,
    licence: Licence = None,
) -> None:
    """SPAQ."""
    from mumu_data.importers.quality import scored_source, spaq_scores

    def read(job: _Job) -> "Source":
        return scored_source("spaq", spaq_scores(scores, scenes), job.rules, mapping)

    _import(read, images, out, name or "spaq", licence, rules)


def places365(
    images: Images,
    labels: Annotated[
        Path | None, typer.Option(help="Such as places365_val.txt. Default: folders name the classes.")
    ] = None,
    categories: Annotated[
        Path | None, typer.Option(help="Default: categories_places365.txt beside --labels.")
    ] = None,
    mapping: MappingFile = None,
    rules: RulesFile = None,
    out: Out = None,
    name: Name = None,
    licence: Licence = None,
) -> None:
    """Places365."""
    from mumu_data.importers.places365 import read_places365

    def read(job: _Job) -> "Source":
        return read_places365(job.report, job.images, labels, categories, job.rules, mapping)

    _import(read, images, out, name or "places365", licence, rules)


def nus_wide(
    images: Images,
    image_list: Annotated[Path, typer.Option(help="Imagelist.txt, TrainImagelist.txt or TestImagelist.txt")],
    labels: Annotated[Path, typer.Option(help="The Groundtruth folder.")],
    mapping: MappingFile = None,
    rules: RulesFile = None,
    out: Out = None,
    name: Name = None,
    licence: Licence = None,
) -> None:
    """NUS-WIDE."""
    from mumu_data.importers.nus_wide import read_nus_wide

    def read(job: _Job) -> "Source":
        return read_nus_wide(job.report, image_list, labels, job.rules, mapping)

    _import(read, images, out, name or "nus-wide", licence, rules)


def mumu(
    files: Annotated[list[Path], typer.Argument(help="train_tag_*.jsonl and train_caption.jsonl")],
    images: Images,
    rules: RulesFile = None,
    out: Out = None,
    name: Name = None,
    licence: Licence = None,
) -> None:
    """The challenge's own training files."""
    from mumu_data.importers.challenge_files import read_challenge_files

    _import(
        lambda job: read_challenge_files(job.report, files, job.rules),
        images,
        out,
        name or "mumu",
        licence,
        rules,
    )


def build_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True, help="Turn a source data set into a split. Nothing is downloaded."
    )
    captions = coco_captions, conceptual_captions, flickr30k
    for command in (coco, *captions, visual_genome, spaq, places365, nus_wide, mumu):
        app.command()(command)
    app.command("lvis", help="LVIS v0.5 and v1.")(_coco_kin("lvis"))
    app.command("objects365", help="Objects365.")(_coco_kin("objects365"))
    app.command("koniq10k", help="KonIQ-10k, from its CSV of votes.")(_opinion_scores("koniq10k"))
    app.command("live-challenge", help="LIVE, from its Data folder or a CSV.")(
        _opinion_scores("live-challenge")
    )
    return app
