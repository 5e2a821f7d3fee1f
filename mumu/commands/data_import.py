"""`mumu data import`: one command for each source format."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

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
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace an import of other files, or an edited one.")
]
Novel = Annotated[Path | None, typer.Option(help="A list of the categories to mark as novel.")]
BoxesOn = Annotated[
    Literal["stored", "upright"] | None, typer.Option(help="How photos with an EXIF rotation were labelled.")
]
AllTags = Annotated[
    bool,
    typer.Option("--all-tags-checked", help="Count a tag that no image has as absent, not as unchecked."),
]


@dataclass(frozen=True)
class _Job:
    format_name: str
    report: "Report"
    images: "ImageFolder"
    rules: "Rules"
    progress: "Progress"


def say_problems(problems: Mapping[str, int], listed_in: Path) -> None:
    if problems:
        note(f"Warning: {listed_in} lists each of these:")
    for kind, count in problems.items():
        note(f"{count:>10,}  {kind}")


def _command(read: Callable[..., "Source"], format_name: str) -> Callable[..., None]:
    """Make a command of `read(job, ...)`: its own options, and those of `_import` that apply to it."""
    specific = list(inspect.signature(read).parameters.values())[1:]
    shared = dict(inspect.signature(_import).parameters)
    extras = ["novel"] * (read in _OF_BOXES) + ["rules"] * (read in _OF_TAGS)
    parameters = [
        shared["images"],
        *specific,
        *(shared[name] for name in (*extras, "out", "name", "licence", "overwrite")),
    ]

    def command(**given: Any) -> None:
        options = {parameter.name: given.pop(parameter.name) for parameter in specific}
        _import(read, format_name, options, **given)

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    return command


def _import(
    read: Callable[..., "Source"],
    format_name: str,
    options: dict[str, Any],
    images: Images,
    novel: Novel = None,
    rules: RulesFile = None,
    out: Out = None,
    name: Name = None,
    licence: Licence = None,
    overwrite: Overwrite = False,
) -> None:
    from mumu_data.importers.image_folder import ImageFolder
    from mumu_data.importers.mappings import mark_novel
    from mumu_data.importers.writer import PROBLEMS_FILE, write_import
    from mumu_scoring.rules import load_rules

    title = name or format_name
    if not re.fullmatch(r"\w[\w .-]*", title):
        raise MumuError(f'The name "{title}" may hold only letters, digits, spaces and . _ -')
    folder, loaded, out = ImageFolder(images), load_rules(rules), out or Path("outputs/sources", title)
    given = (rules, novel, *options.values(), *options.get("files", ()), *(options.get("image_lists") or ()))
    inputs = [path for path in given if isinstance(path, Path)]
    with show_progress() as progress:

        def read_named(report: "Report") -> "Source":
            source = read(_Job(format_name, report, folder, loaded, progress), **options)
            source.name, source.licence = title, licence or source.licence
            if novel:
                mark_novel(source, novel)
            return source

        info = write_import(
            read_named, folder, out, loaded, inputs=inputs, overwrite=overwrite, progress=progress
        )
    say(f"Wrote {out}: {', '.join(f'{count:,} {what}' for what, count in info.counts.items() if count)}.")
    say_problems(info.problems, out / PROBLEMS_FILE)


def _images(job: _Job) -> "Source":
    from mumu_data.importers.own_labels import read_images

    return read_images(job.report, job.images)


def _folders(job: _Job, all_tags: AllTags = False, mapping: MappingFile = None) -> "Source":
    from mumu_data.importers.own_labels import read_folders

    return read_folders(job.report, job.images, job.rules, mapping, all_tags)


def _csv(
    job: _Job,
    labels: Annotated[Path, typer.Option(help="A CSV, TSV or xlsx file, with a column `image`.")],
    all_tags: AllTags = False,
    mapping: MappingFile = None,
) -> "Source":
    from mumu_data.importers.own_labels import read_label_table

    return read_label_table(job.report, labels, job.rules, mapping, all_tags)


def _yolo(
    job: _Job,
    labels: Annotated[
        Path | None, typer.Option(help="The folder of .txt files. Default: `labels` in place of `images`.")
    ] = None,
    categories: Annotated[
        Path | None,
        typer.Option(help="The class names. Default: a data.yaml or classes.txt near the labels."),
    ] = None,
    image_lists: Annotated[
        list[Path] | None,
        typer.Option("--image-list", help="The photos to import. Default: a train.txt near the labels."),
    ] = None,
    rows: Annotated[
        Literal["box", "polygon", "tracked-polygon"] | None,
        typer.Option(help="What long rows hold, where they do not tell."),
    ] = None,
    boxes_on: BoxesOn = None,
    mapping: MappingFile = None,
) -> "Source":
    from mumu_data.importers.yolo import read_yolo

    return read_yolo(job.report, job.images, labels, categories, mapping, boxes_on, image_lists or (), rows)


def _voc(
    job: _Job,
    labels: Annotated[
        Path | None, typer.Option(help="The folder of .xml files. Default: Annotations beside the images.")
    ] = None,
    image_list: Annotated[Path | None, typer.Option(help="Such as ImageSets/Main/train.txt.")] = None,
    boxes_on: BoxesOn = None,
    mapping: MappingFile = None,
) -> "Source":
    from mumu_data.importers.voc import read_voc

    return read_voc(job.report, job.images, labels, image_list, mapping, boxes_on)


def _coco(
    job: _Job,
    instances: Annotated[Path | None, typer.Option(help="The JSON file of boxes.")] = None,
    captions: Annotated[Path | None, typer.Option(help="The JSON file of captions.")] = None,
    boxes_on: BoxesOn = None,
    crowds_as_objects: Annotated[
        bool, typer.Option("--crowds-as-objects", help="Ignore iscrowd, which CVAT sets on every mask.")
    ] = False,
    mapping: MappingFile = None,
) -> "Source":
    from mumu_data.importers.coco import read_coco

    return read_coco(
        job.report,
        instances=instances,
        captions=captions,
        name=job.format_name.removesuffix("-captions"),
        mapping=mapping,
        box_grid=boxes_on,
        crowds_as_objects=crowds_as_objects,
        progress=job.progress,
    )


def _coco_captions(
    job: _Job,
    captions: Annotated[Path, typer.Option(help="Such as captions_train2017.json, or dataset_coco.json.")],
) -> "Source":
    return _coco(job, captions=captions)


def _coco_boxes(
    job: _Job,
    instances: Annotated[Path, typer.Option(help="The JSON file of boxes.")],
    boxes_on: BoxesOn = None,
    mapping: MappingFile = None,
) -> "Source":
    return _coco(job, instances, boxes_on=boxes_on, mapping=mapping)


def _visual_genome(
    job: _Job,
    objects: Annotated[Path, typer.Option(help="objects.json")],
    image_data: Annotated[Path | None, typer.Option(help="image_data.json, to check the sizes.")] = None,
    min_count: Annotated[int, typer.Option(min=1, help="Leave out categories with fewer objects.")] = 1,
    boxes_on: BoxesOn = None,
) -> "Source":
    from mumu_data.importers.visual_genome import read_visual_genome

    source = read_visual_genome(job.report, objects, image_data, min_count, job.progress)
    source.box_grid = boxes_on
    return source


def _flickr30k(
    job: _Job,
    captions: Annotated[Path, typer.Option(help="results_20130124.token or dataset_flickr30k.json")],
) -> "Source":
    from mumu_data.importers.captions import read_flickr30k

    return read_flickr30k(job.report, captions)


def _conceptual_captions(
    job: _Job,
    captions: Annotated[Path, typer.Option(help="The TSV of captions and URLs.")],
    first_row: Annotated[
        int | None, typer.Option(min=0, help="For images named by row: the first row's number.")
    ] = None,
) -> "Source":
    from mumu_data.importers.captions import read_conceptual_captions

    return read_conceptual_captions(job.report, captions, job.images, first_row)


def _opinion_scores(
    job: _Job, scores: Annotated[Path, typer.Option(help="The opinion scores.")], mapping: MappingFile = None
) -> "Source":
    from mumu_data.importers.quality import koniq_scores, live_scores, scored_source

    rows = koniq_scores(scores) if job.format_name == "koniq10k" else live_scores(scores, job.report)
    return scored_source(job.format_name, rows, job.rules, mapping)


def _spaq(
    job: _Job,
    scores: Annotated[Path, typer.Option(help="MOS and Image attribute scores.xlsx")],
    scenes: Annotated[Path | None, typer.Option(help="Scene category labels.xlsx")] = None,
    mapping: MappingFile = None,
) -> "Source":
    from mumu_data.importers.quality import scored_source, spaq_scores

    return scored_source("spaq", spaq_scores(scores, scenes), job.rules, mapping)


def _places365(
    job: _Job,
    labels: Annotated[
        Path | None, typer.Option(help="Such as places365_val.txt. Default: folders name the classes.")
    ] = None,
    categories: Annotated[
        Path | None, typer.Option(help="Default: categories_places365.txt beside --labels.")
    ] = None,
    mapping: MappingFile = None,
) -> "Source":
    from mumu_data.importers.places365 import read_places365

    return read_places365(job.report, job.images, labels, categories, job.rules, mapping)


def _nus_wide(
    job: _Job,
    image_list: Annotated[Path, typer.Option(help="Imagelist.txt, TrainImagelist.txt or TestImagelist.txt")],
    labels: Annotated[Path, typer.Option(help="The Groundtruth folder.")],
    mapping: MappingFile = None,
) -> "Source":
    from mumu_data.importers.nus_wide import read_nus_wide

    return read_nus_wide(job.report, image_list, labels, job.rules, mapping)


def _challenge_files(
    job: _Job, files: Annotated[list[Path], typer.Argument(help="train_tag_*.jsonl and train_caption.jsonl")]
) -> "Source":
    from mumu_data.importers.challenge_files import read_challenge_files

    return read_challenge_files(job.report, files, job.rules)


_OF_BOXES = (_yolo, _voc, _coco, _coco_boxes, _visual_genome)
_OF_TAGS = (_folders, _csv, _opinion_scores, _spaq, _places365, _nus_wide, _challenge_files)
_FORMATS: dict[str, tuple[Callable[..., "Source"], str]] = {
    "images": (_images, "A folder of photos without labels, for `mumu label`."),
    "folders": (_folders, "A folder of photos for each tag."),
    "csv": (_csv, "A table of your own tags or captions."),
    "yolo": (_yolo, "YOLO's boxes, polygons and oriented boxes."),
    "voc": (_voc, "Pascal VOC's XML files."),
    "coco": (_coco, "COCO, and any data in its format."),
    "coco-captions": (_coco_captions, "COCO Captions."),
    "lvis": (_coco_boxes, "LVIS v0.5 and v1."),
    "objects365": (_coco_boxes, "Objects365."),
    "visual-genome": (_visual_genome, "Visual Genome's objects."),
    "flickr30k": (_flickr30k, "Flickr30k."),
    "conceptual-captions": (_conceptual_captions, "Conceptual Captions, once downloaded."),
    "koniq10k": (_opinion_scores, "KonIQ-10k, from its CSV of votes."),
    "live-challenge": (_opinion_scores, "LIVE, from its Data folder or a CSV."),
    "spaq": (_spaq, "SPAQ."),
    "places365": (_places365, "Places365."),
    "nus-wide": (_nus_wide, "NUS-WIDE."),
    "mumu": (_challenge_files, "The challenge's own training files."),
}


def build_app() -> typer.Typer:
    app = typer.Typer(
        no_args_is_help=True, help="Turn a source data set into a split. Nothing is downloaded."
    )
    for name, (read, summary) in _FORMATS.items():
        app.command(name, help=summary)(_command(read, name))
    return app
