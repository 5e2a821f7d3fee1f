"""Which images show the same thing.

A *cluster* is the images that look alike. It goes to one split, so a false match there costs nothing.
A *photo* is the images of a cluster that are surely one picture. Their labels are merged.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from mumu_data.fingerprints import FINE_RADIUS
from mumu_data.importers.boxes import same_shape
from mumu_data.importers.source import Report
from mumu_data.splitting.near_hashes import join, near_groups
from mumu_data.splitting.pool import UNRATED, Pool

Photo = list[int]
"""Images of the pool. The first is the one whose file is used."""

_PLACEHOLDER_REPEATS = 10
_RECENT_PHOTOS = 32


@dataclass(frozen=True)
class DuplicateClusters:
    """A cluster's number is that of its lowest image."""

    of_image: np.ndarray
    sizes: np.ndarray
    """The photos in each cluster, and 0 for a number that is no cluster."""
    several: dict[int, list[Photo]]
    """The photos of each cluster that has more than one image."""

    def photos(self, cluster: int) -> list[Photo]:
        return self.several.get(cluster, [[cluster]])


def find_clusters(pool: Pool, report: Report) -> DuplicateClusters:
    prints, images = pool.fingerprints, np.arange(len(pool))
    turned = np.flatnonzero(prints["upright"] != prints["coarse"])
    owners = np.concatenate((images, turned))
    groups = near_groups(np.concatenate((prints["coarse"], prints["upright"][turned])))
    _, first, position = np.unique(groups, return_index=True, return_inverse=True)
    of_image = images.copy()
    join(of_image, owners, owners[first[position]])
    sizes = np.bincount(of_image, minlength=len(pool))
    members: dict[int, list[int]] = defaultdict(list)
    for image in np.flatnonzero(sizes[of_image] > 1).tolist():
        members[int(of_image[image])].append(image)
    several = {cluster: _photos(pool, alike, report) for cluster, alike in members.items()}
    for cluster, photos in several.items():
        sizes[cluster] = len(photos)
    return DuplicateClusters(of_image, sizes, several)


def _photos(pool: Pool, cluster: list[int], report: Report) -> list[Photo]:
    prints = pool.fingerprints
    by_content: dict[bytes, Photo] = defaultdict(list)
    for image in sorted(cluster, key=lambda image: (int(prints["coarse"][image]), pool.content(image))):
        by_content[pool.content(image)].append(image)
    photos: list[Photo] = []
    for files in by_content.values():
        if max(Counter(pool.source_of[image] for image in files).values()) > _PLACEHOLDER_REPEATS:
            # Dead Flickr and web links all download as one "photo unavailable" picture.
            for image in files:
                report(
                    "placeholder image, left out",
                    pool.record(image).image,
                    f"one of {len(files)} equal files",
                )
        elif match := next(
            (photo for photo in photos[-_RECENT_PHOTOS:] if _same_photo(pool, photo, files)), None
        ):
            match += files
        else:
            photos.append(files)
    for photo in photos:
        photo.sort(key=lambda image: -int(prints["width"][image]) * int(prints["height"][image]))
    return photos


def _same_photo(pool: Pool, first: Photo, second: Photo) -> bool:
    # A rating of quality holds for one file, and not for its resized or recompressed copy.
    if any(pool.quality[image] != UNRATED for image in first + second):
        return False
    # Two files of one source may be frames of a video, which differ by less than a hash can see.
    if {pool.source_of[image] for image in first} & {pool.source_of[image] for image in second}:
        return False
    ours, theirs = pool.fingerprints[first[0]], pool.fingerprints[second[0]]
    shapes = [(int(image["width"]), int(image["height"])) for image in (ours, theirs)]
    return same_shape(*shapes) and int(np.bitwise_count(ours["fine"] ^ theirs["fine"]).sum()) <= FINE_RADIUS
