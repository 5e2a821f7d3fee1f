"""`mumu data import`: one command for each source format."""

import re
from collections.abc import Callable, Iterable, Mapping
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
Novel = Annotated[Path | None, typer.Option(help="A list of the categories to mark as novel.")]
BoxesOn = Annotated[
    Literal["stored", "upright"] | None, typer.Option(help="How photos with an EXIF rotation were labelled.")
]
AllTags = Annotated[
    bool,
    typer.Option("--all-tags-checked", help="Count a tag that no image has as absent, not as unchecked."),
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
    novel: Path | None = None,
    labels: Iterable[Path | None] = (),
) -> None:
    from mumu_data.importers.image_folder import ImageFolder
    from mumu_data.importers.mappings import mark_novel
    from mumu_data.importers.writer import PROBLEMS_FILE, write_import
    from mumu_scoring.rules import load_rules

    if not re.fullmatch(r"\w[\w .-]*", name):
        raise MumuError(f'The name "{name}" may hold only letters, digits, spaces and . _ -')
    folder, rules, out = ImageFolder(images), load_rules(rules_file), out or Path("outputs/sources", name)
    with show_progress() as progress:

        def read_named(report: "Report") -> "Source":
            source = read(_Job(report, folder, rules, progress))
            source.name, source.licence = name, licence or source.licence
            if novel:
                mark_novel(source, novel)
            return source

        info = write_import(
            read_named, folder, out, rules, inputs=[rules_file, novel, *labels], progress=progress
        )
    say(f"Wrote {out}: {', '.join(f'{count:,} {what}' for what, count in info.counts.items() if count)}.")
    say_problems(info.problems, out / PROBLEMS_FILE)


def coco(
    images: Images,
    instances: Annotated[Path | None, typer.Option(help="The JSON file of boxes.")] = None,
    captions: Annotated[Path | None, typer.Option(help="The JSON file of captions.")] = None,
    boxes_on: BoxesOn = None,
    crowds_as_objects: Annotated[
        bool, typer.Option("--crowds-as-objects", help="Ignore iscrowd, which CVAT sets on every mask.")
    ] = False,
    novel: Novel = None,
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
            crowds_as_objects=crowds_as_objects,
            progress=job.progress,
        )

    _import(read, images, out, name or "coco", licence, novel=novel)


def coco_captions(
    images: Images,
    captions: Annotated[Path, typer.Option(help="Such as captions_train2017.json, or dataset_coco.json.")],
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
        novel: Novel = None,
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

        _import(read, images, out, name or format_name, licence, novel=novel)

    return command


def yolo(
    images: Images,
    labels: Annotated[
        Path | None, typer.Option(help="The folder of .txt files. Default: `labels` in place of `images`.")
    ] = None,
    categories: Annotated[
        Path | None,
        typer.Option(help="The class names. Default: a data.yaml or classes.txt near the labels."),
    ] = None,
    boxes_on: BoxesOn = None,
    novel: Novel = None,
    mapping: MappingFile = None,
    out: Out = None,
    name: Name = None,
    licence: Licence = None,
) -> None:
    """YOLO's boxes, polygons and oriented boxes."""
    from mumu_data.importers.yolo import read_yolo

    def read(job: _Job) -> "Source":
        return read_yolo(job.report, job.images, labels, categories, mapping, boxes_on)

    _import(read, images, out, name or "yolo", licence, novel=novel, labels=[categories])


def voc(
    images: Images,
    labels: Annotated[
        Path | None, typer.Option(help="The folder of .xml files. Default: Annotations beside the images.")
    ] = None,
    image_list: Annotated[Path | None, typer.Option(help="Such as ImageSets/Main/train.txt.")] = None,
    boxes_on: BoxesOn = None,
    novel: Novel = None,
    mapping: MappingFile = None,
    out: Out = None,
    name: Name = None,
    licence: Licence = None,
) -> None:
    """Pascal VOC's XML files."""
    from mumu_data.importers.voc import read_voc

    def read(job: _Job) -> "Source":
        return read_voc(job.report, job.images, labels, image_list, mapping, boxes_on)

    _import(read, images, out, name or "voc", licence, novel=novel)


def folders(
    images: Images,
    all_tags: AllTags = False,
    mapping: MappingFile = None,
    rules: RulesFile = None,
    out: Out = None,
    name: Name = None,
    licence: Licence = None,
) -> None:
    """A folder of photos for each tag."""
    from mumu_data.importers.own_labels import read_folders

    def read(job: _Job) -> "Source":
        return read_folders(job.report, job.images, job.rules, mapping, all_tags)

    _import(read, images, out, name or "folders", licence, rules)


def csv(
    images: Images,
    labels: Annotated[Path, typer.Option(help="A CSV, TSV or xlsx file, with a column `image`.")],
    all_tags: AllTags = False,
    mapping: MappingFile = None,
    rules: RulesFile = None,
    out: Out = None,
    name: Name = None,
    licence: Licence = None,
) -> None:
    """A table of your own tags or captions."""
    from mumu_data.importers.own_labels import read_label_table

    def read(job: _Job) -> "Source":
        return read_label_table(job.report, labels, job.rules, mapping, all_tags)

    _import(read, images, out, name or "csv", licence, rules)


def visual_genome(
    images: Images,
    objects: Annotated[Path, typer.Option(help="objects.json")],
    image_data: Annotated[Path | None, typer.Option(help="image_data.json, to check the sizes.")] = None,
    min_count: Annotated[int, typer.Option(min=1, help="Leave out categories with fewer objects.")] = 1,
    novel: Novel = None,
    out: Out = None,
    name: Name = None,
    licence: Licence = None,
) -> None:
    """Visual Genome's objects."""
    from mumu_data.importers.visual_genome import read_visual_genome

    def read(job: _Job) -> "Source":
        return read_visual_genome(job.report, objects, image_data, min_count, job.progress)

    _import(read, images, out, name or "visual-genome", licence, novel=novel)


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
        labels=files,
    )


def build_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True, help="Turn a source data set into a split. Nothing is downloaded."
    )
    captions = coco_captions, conceptual_captions, flickr30k
    for command in (folders, csv, yolo, voc, coco, *captions, visual_genome, spaq, places365, nus_wide, mumu):
        app.command()(command)
    app.command("lvis", help="LVIS v0.5 and v1.")(_coco_kin("lvis"))
    app.command("objects365", help="Objects365.")(_coco_kin("objects365"))
    app.command("koniq10k", help="KonIQ-10k, from its CSV of votes.")(_opinion_scores("koniq10k"))
    app.command("live-challenge", help="LIVE, from its Data folder or a CSV.")(
        _opinion_scores("live-challenge")
    )
    return app
