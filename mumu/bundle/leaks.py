"""Looks for test labels in everything that participants can read."""

import gzip
import io
import itertools
import re
import unicodedata
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from json import detect_encoding
from pathlib import Path, PurePosixPath

from mumu.bundle.archive import ZIP_ERRORS, read_content
from mumu.bundle.downloads import CHECKSUMS, ID_LIST, Download
from mumu_scoring.common.archives import Content, open_content, size_of
from mumu_scoring.common.errors import MumuError
from mumu_scoring.common.files import file_digest
from mumu_scoring.common.images import IMAGE_SUFFIXES, open_image
from mumu_scoring.common.textfiles import read_text
from mumu_scoring.rules import Rules
from mumu_scoring.split import Category
from mumu_scoring.text_rules import normalize_label, without_qualifier

Phrase = tuple[str, ...]

STOCK_WORDS_FILE = Path(__file__).with_name("stock_words.txt")
_NAME, _CAPTION, _ID, _PUBLIC = "the novel name", "the test caption", "the test image id", "public"
_WORD = re.compile(r"[^\W_]+")
_JSON_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})|\\[nrt]")
_ID_FIELD = re.compile(r'"image_id"\s*:\s*"([^"]+)"')
# These are the same for any categories, so a name in them is a coincidence.
_SOURCE_CODE = re.compile(
    r"(^|/)mumu_(scoring|ingestion)/(.*\.(py|html|java)|rules\.yaml)$"
    r"|^\w+_program/\w+\.(py|yaml)$|^starting_kit/(rules\.yaml|predictions\.schema\.json)$"
)
# A public split's images and captions may show or name anything. Its categories are checked by name.
_PUBLIC_SPLIT = re.compile(
    r"(public_data/validation/)?(train|validation)/(images/|annotations\.jsonl$)"
    r"|(starting_kit/sample_|input_data/reproduction/)?images/"
)
# Shorter ones occur in any text by chance.
_MIN_CAPTION_WORDS, _MIN_ID_CHARACTERS, _MIN_FILE_BYTES = 4, 8, 200
_SHOWN_LEAKS = 12


def words_of(text: str) -> Phrase:
    text = _JSON_ESCAPE.sub(lambda match: chr(int(match[1], 16)) if match[1] else " ", text)
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


def _spellings(category: Category) -> set[Phrase]:
    bare = without_qualifier(normalize_label(category.name))
    return {words_of(spelling) for spelling in (category.name, bare, *category.synonyms)} - {()}


class Secrets:
    """The novel names, captions and image ids of the test splits and the audit set."""

    def __init__(
        self, downloads: Mapping[str, Download], rules: Rules, public_names: Collection[str]
    ) -> None:
        self._tests = [download for download in downloads.values() if download.secret]
        self._public = [download for download in downloads.values() if not download.secret]
        self._allowed = {words_of(name) for name in public_names}
        # MUMU's own text says "train" and "tie" whatever the categories are, which tells nobody anything.
        self._stock_words = set(words_of(read_text(STOCK_WORDS_FILE)))
        self._kinds: dict[Phrase, str] = {}
        self._ids: set[str] = set()
        for download in self._tests:
            self._learn(download)
        self._forget(downloads["validation"], rules)
        self._lengths: dict[str, set[int]] = {}
        for phrase in self._kinds:
            self._lengths.setdefault(phrase[0], set()).add(len(phrase))

    def _novel(self, download: Download) -> list[Category]:
        novel = (category for category in download.split.categories if category.novel)
        return [category for category in novel if words_of(category.name) not in self._allowed]

    def _learn(self, download: Download) -> None:
        for record in download.split.records():
            self._ids.add(record.image_id)
            if len(record.image_id) >= _MIN_ID_CHARACTERS and words_of(record.image_id):
                self._kinds[words_of(record.image_id)] = _ID
            for caption in map(words_of, record.captions or ()):
                if len(caption) >= _MIN_CAPTION_WORDS:
                    self._kinds[caption] = _CAPTION
        for category in self._novel(download):
            for *head, last in _spellings(category):
                self._kinds |= {(*head, last + ending): _NAME for ending in ("", "s", "es")}

    def _forget(self, validation: Download, rules: Rules) -> None:
        """Public phrases stay in the index, so that a base "hot dog" is not read as a novel "dog"."""
        of_rules = (
            *(label for _, label in rules.tag_labels),
            *rules.prizes.awards,
            rules.captioning.clip.prefix,
        )
        public = {*map(words_of, of_rules), *self._allowed}
        for download in self._public:
            public.update(*map(_spellings, download.split.categories))
        self._kinds |= dict.fromkeys(public - {()}, _PUBLIC)
        for record in validation.split.records():
            self._ids.discard(record.image_id)
            for phrase in map(words_of, (record.image_id, *(record.captions or ()))):
                if self._kinds.get(phrase) in (_ID, _CAPTION):
                    del self._kinds[phrase]

    def in_public_splits(self, with_images: Collection[str]) -> Iterator[str]:
        """Leaks through the labels that participants get. Their captions may mention anything."""
        for public in self._public:
            names = {words_of(category.name) for category in public.split.categories}
            copies = {p.sha256: p.image_id for p in public.pictures} if public.name in with_images else {}
            for test in self._tests:
                for category in self._novel(test):
                    if words_of(category.name) in names:
                        yield f'{public.name}/categories.json: {_NAME} "{category.name}" of {test.name}'
                for picture in test.pictures:
                    if twin := copies.get(picture.sha256):
                        yield f'{public.name}: the labels of "{twin}", which is also an image of {test.name}'

    def in_files(self, files: Mapping[str, Content]) -> Iterator[str]:
        for name, content in files.items():
            if not _PUBLIC_SPLIT.match(name):
                yield from self._in_file(name, content)

    def _in_file(self, name: str, content: Content) -> Iterator[str]:
        path = PurePosixPath(name)
        is_image = path.suffix.lower() in IMAGE_SUFFIXES
        data = b"" if is_image else read_content(content)
        if members := _members(name, data):
            for inner, member in members.items():
                yield from self._in_file(f"{name}/{inner}", member)
            return
        text = _image_metadata(content) if is_image else data.decode(detect_encoding(data[:4]), "replace")
        kinds = {_CAPTION, _ID} if _SOURCE_CODE.search(name) else {_NAME, _CAPTION, _ID}
        lists_ids = path.name in (ID_LIST, CHECKSUMS) or path.parent.name == "image_ids"
        if lists_ids or is_image:
            kinds.remove(_ID)
        # In an id or in an image's metadata, even "train" is no word of ours.
        passed_over = set() if path.name == ID_LIST or is_image else self._stock_words
        leaks = [
            *self._in_text(path.stem, kinds, self._stock_words),
            *self._in_text(text, kinds, passed_over),
        ]
        yield from (f"{name}: {leak}" for leak in leaks)

    def _in_text(self, text: str, kinds: Collection[str], passed_over: set[str]) -> Iterator[str]:
        for image_id in _ID_FIELD.findall(text):
            if image_id in self._ids:
                yield f'{_ID} "{image_id}"'
        words, end = words_of(text), 0
        for start in (position for position, word in enumerate(words) if word in self._lengths):
            if start < end:
                continue
            lengths = sorted(self._lengths[words[start]], reverse=True)
            candidates = (words[start : start + length] for length in lengths)
            phrase = next((candidate for candidate in candidates if candidate in self._kinds), ())
            if self._kinds.get(phrase) in kinds and not passed_over.issuperset(phrase):
                yield f'{self._kinds[phrase]} "{" ".join(phrase)}"'
            end = start + len(phrase)


def copies(files: Mapping[str, Content], of: Iterable[Content], harmless: Iterable[Content]) -> Iterator[str]:
    """The files that equal a part of a hidden reference, whose arrays no search for text would find."""
    secret = {file_digest(part): size_of(part) for part in of if size_of(part) >= _MIN_FILE_BYTES}
    for digest in map(file_digest, harmless):
        secret.pop(digest, None)
    sizes = set(secret.values())
    for name, content in files.items():
        if size_of(content) in sizes and file_digest(content) in secret:
            yield f"{name}: a copy of a file of a hidden reference"


def _members(name: str, data: bytes) -> dict[str, bytes]:
    """What a ZIP, a workbook or a gzip file holds."""
    try:
        if data.startswith(b"\x1f\x8b"):
            return {PurePosixPath(name).stem: gzip.decompress(data)}
        if data.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                return {inner: archive.read(inner) for inner in archive.namelist()}
    except (*ZIP_ERRORS, OSError) as error:
        raise MumuError(f"{name} cannot be unpacked, so it cannot be checked for leaks: {error}.") from error
    return {}


def _image_metadata(content: Content) -> str:
    """EXIF, XMP, comments and text chunks. A colour profile's words are about colour."""
    from PIL import Image

    try:
        with open_content(content) as file, open_image(file) as image:
            values = [value for key, value in image.info.items() if key != "icc_profile"]
            exif = Image.Exif()
            exif.load(image.info.get("exif", b""))
            values += [*exif.values(), *exif.get_ifd(0x8769).values()]
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return read_content(content).decode(errors="replace")
    values += [part for value in values if isinstance(value, dict) for part in value.values()]
    texts = [
        value.replace(b"\0", b"").decode("latin-1") if isinstance(value, bytes) else value for value in values
    ]
    # Short runs of letters occur in binary fields by chance.
    return "\n".join(
        run for text in texts if isinstance(text, str) for run in re.findall(r"[\w ,.'-]{4,}", text)
    )


def refuse_leaks(*searches: Iterable[str]) -> None:
    leaks = list(dict.fromkeys(itertools.chain(*searches)))
    if not leaks:
        return
    lines = leaks[:_SHOWN_LEAKS] + [f"and {len(leaks) - _SHOWN_LEAKS} more"] * (len(leaks) > _SHOWN_LEAKS)
    raise MumuError(
        "\n  ".join(("Participants could read test labels, so nothing was written:", *lines))
        + "\nRemove these. If a novel name is meant to be known, list it under public_names in the settings."
    )
