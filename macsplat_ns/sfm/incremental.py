"""Cameras for a set of photos. COLMAP places those that match well, and patches then join the others one at a time."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Float
from scipy.cluster.hierarchy import DisjointSet

from macsplat_ns.geometry.camera_rows import LENS, POSITION, RADIAL, Rows, TwoRows, moved, rays_of, rotation_of
from macsplat_ns.geometry.epipolar import epipolar_errors
from macsplat_ns.geometry.solvers import INLIER_ERROR, locate
from macsplat_ns.geometry.views import Pair
from macsplat_ns.progress import track
from macsplat_ns.sfm.bundle import Sightings, Tracks, adjust, agreeing, cell_keys
from macsplat_ns.sfm.colmap_mapping import Model, colmap_models
from macsplat_ns.sfm.features import Matches
from macsplat_ns.sfm.graph import (
    LEFT_OUT,
    MEDIAN_DEPTH,
    Refusal,
    SparseModel,
    choose_pairs,
    connect,
    join_up,
    pair_worth,
    ranked_partners,
    why_none_connect,
)
from macsplat_ns.sfm.images import SfmImage
from macsplat_ns.sfm.pairing import match_candidates
from macsplat_ns.sfm.patches import Patches
from macsplat_ns.sfm.priors import placed_camera, unposed_rows, zooms_to_try
from macsplat_ns.sfm.two_view import Link, is_flat, link, link_posed

LINKS_PER_PHOTO = 3  # more only if the photos do not join up
MIN_SHARED_POINTS, MIN_AGREEING_SHARE = 12, 0.5
ROUGH_CELLS, FINAL_CELLS = 300, 1500
MATCH_ERROR, MIN_FITTING_MATCHES = 0.004, 10  # the first as a share of the long side
SETTLED_SIZE = 40  # patches do not improve a COLMAP model of more photos than this
LEAST_SEQUENCE = 5  # photos
FEW_PHOTOS = 12  # past this, a new photo moves only its neighbours
Links = dict[Pair[int], Link]


def estimate_cameras(images: Sequence[SfmImage], matches: Mapping[Pair[int], Matches] | None = None) -> SparseModel:
    """Without `matches`, the images' own features are matched."""
    matches = matches or match_candidates([image.features for image in images])
    models = [model for model in colmap_models(images, matches) if not _may_be_a_twin(images, model, matches)]
    informed = _with_lenses_of(models[0], images) if models else images

    def relate(a: int, b: int) -> Link | Refusal:
        return link((informed[a], informed[b]), in_sequence=b == a + 1 and len(images) >= LEAST_SEQUENCE)

    links, refusals = connect(images, matches, relate, LINKS_PER_PHOTO, models)
    if linked := {*_photos_in(links)}:
        models = [model for model in models if model.keys() & linked]
    fitting, settled = {}, set()
    if models:
        fitting = _matches_that_fit(images, models[0], matches)
        settled = set(models[0]) if len(models[0]) > SETTLED_SIZE else set()
        rows, links = _extend(images, models, matches, links, settled)
    else:
        rows, links = _assemble(images, links)
    placed = sorted({*_photos_in(links), *(models[0] if models else ())})
    firm = fitting | {pair: found.firm for pair, found in links.items()}
    rows = _in_first_frame(rows, placed[0], firm)
    worth = {pair: pair_worth(rows[[*pair]], found) for pair, found in firm.items()}
    return SparseModel(
        cameras={index: placed_camera(images[index], rows[index]) for index in placed},
        pairs=choose_pairs(worth),
        matches=firm,
        unplaced={i: LEFT_OUT[refusals.get(i, "unrelated")] for i in sorted(set(range(len(images))) - set(placed))},
        units="arbitrary",
        distortions={index: rows[index, RADIAL] for index in placed},
        settled=frozenset(settled),
    )


def _may_be_a_twin(images: Sequence[SfmImage], model: Model, matches: Mapping[Pair[int], Matches]) -> bool:
    """A flat subject fits two poses, and COLMAP starts from either. With few photos, it may never find out."""
    return len(model) <= FEW_PHOTOS and all(map(is_flat, _matches_that_fit(images, model, matches).values()))


def _with_lenses_of(model: Model, images: Sequence[SfmImage]) -> list[SfmImage]:
    """Where no focal length is known, that of a like photo saves trying many."""
    lenses = {(images[index].lens_key, images[index].view.camera.size): row for index, row in model.items()}
    guesses = [lenses.get((image.lens_key, image.view.camera.size), image.lens_guess) for image in images]
    return [
        replace(image, lens_guess=guess) if image.calibration == "unknown" else image
        for image, guess in zip(images, guesses, strict=True)
    ]


def _matches_that_fit(
    images: Sequence[SfmImage], model: Model, matches: Mapping[Pair[int], Matches]
) -> dict[Pair[int], Matches]:
    kept = {}
    for (a, b), found in matches.items():
        if a in model and b in model:
            errors = epipolar_errors(model[a], model[b], found.pixels, found.matched)
            kept[a, b] = found[errors < MATCH_ERROR * max(images[b].view.camera.size)]
    return {pair: found for pair, found in kept.items() if len(found) >= MIN_FITTING_MATCHES}


def _links_within(
    images: Sequence[SfmImage], model: Model, matches: Mapping[Pair[int], Matches], skipped: Collection[int] = ()
) -> Links:
    """Between each photo and its best partners, and wherever else the photos would not join up."""
    fitting = _matches_that_fit(images, model, matches)
    worth = {(a, b): pair_worth(np.stack([model[a], model[b]]), found) for (a, b), found in fitting.items()}
    ranked = {index: others for index, others in ranked_partners(worth).items() if index not in skipped}
    chosen = {(min(a, b), max(a, b)) for a, others in ranked.items() for b, _ in others[:LINKS_PER_PHOTO]}
    links, groups = {}, DisjointSet(model)
    for a, b in track(sorted(worth, key=worth.__getitem__, reverse=True), len(worth), "Spreading patches"):
        is_wanted = (a, b) in chosen or not (skipped or groups.connected(a, b))
        if is_wanted and (found := link_posed((images[a], images[b]), np.stack([model[a], model[b]]), fitting[a, b])):
            links[a, b] = found
            groups.merge(a, b)
    return links


def _extend(
    images: Sequence[SfmImage],
    models: Sequence[Model],
    matches: Mapping[Pair[int], Matches],
    links: Links,
    settled: set[int],
) -> tuple[Rows, Links]:
    """The cameras of the largest model and of the photos that can be joined to it, and the links that agree."""
    largest, *others = models
    linked, rows = _photos_in(links), unposed_rows(images)
    rows[[*largest]] = [*largest.values()]
    used = _links_within(images, largest, matches, settled - {*linked})
    for model in others:
        links = links | _links_within(images, model, matches) if linked else links
    # A camera that no patch ties to the others would be left behind as they move.
    held = settled if settled or join_up(used, largest) else set(largest)
    rows, used, _ = _grow(images, links, rows, used, set(largest), held)
    return rows, used


def _assemble(images: Sequence[SfmImage], links: Links) -> tuple[Rows, Links]:
    """The cameras that grow from the best link, and the links that agree with them."""
    first, grown = max(links, key=lambda pair: pair_worth(links[pair].rows, links[pair].firm)), []
    for start in filter(None, (links[first], links[first].twin)):
        rows = unposed_rows(images)
        rows[[*first]] = start.rows
        grown.append(_grow(images, links, rows, {first: start}, set(first), set()))
    rows, used, _ = min(grown, key=lambda each: (-len(each[1]), each[2]))
    if len(used) == 1 and links[first].twin:
        raise why_none_connect(images, dict.fromkeys(first, "ambiguous"))
    return rows, used


def _grow(
    images: Sequence[SfmImage], links: Links, rows: Rows, used: Links, placed: set[int], held: set[int]
) -> tuple[Rows, Links, float]:
    """Adds the best linked photo, for as long as one can be added. The last is the cost of the adjustment."""
    failed, cost, start = set(), 0.0, len(used)
    while True:
        offers: dict[int, Links] = {}
        for pair, found in links.items():
            if len(new := {*pair} - placed) == 1:
                offers.setdefault(new.pop(), {})[pair] = found
        offers = {new: fresh for new, fresh in offers.items() if new not in failed}
        if not offers:
            break
        new = max(offers, key=lambda index: sum(len(found.firm) for found in offers[index].values()))
        if (added := _add_photo(images, rows, used, new, offers[new], held)) is None:
            failed.add(new)
            continue
        rows, fresh = added
        used, placed = used | fresh, placed | {new}
        # Its neighbours have more points now, so theirs may try again.
        failed -= {index for pair in links if {*pair} & {*_photos_in(fresh)} for index in pair}
    if len(used) > (1 if len(placed) <= FEW_PHOTOS else start):
        noise = float(np.median([found.noise for found in used.values()]))
        rows, cost = adjust(images, rows, _sightings(used), noise, FINAL_CELLS, 15, with_lenses=True, held=held)
    return rows, used, cost


def _add_photo(
    images: Sequence[SfmImage], rows: Rows, used: Links, new: int, fresh: Links, held: set[int]
) -> tuple[Rows, Links] | None:
    """The cameras with this one among them, and those of its links that agree."""
    image, trial, partners = images[new], rows.copy(), {*_photos_in(fresh)} - {new}
    known, seen = _sightings(used), [np.zeros((0, 5))]
    for own in sorted(partners & {*_photos_in(used)}):
        keys, points = _points(Tracks(own, known), rows)
        found = _sightings(fresh)[own, new].matches
        _, here, there = np.intersect1d(keys, cell_keys(found.pixels), return_indices=True)
        seen.append(np.column_stack([points[here], found.matched[there]]))
    table = np.concatenate(seen)
    table = table[:: len(table) // FINAL_CELLS + 1]
    for sibling in _photos_in(used):
        is_alike = images[sibling].lens_key == image.lens_key and image.calibration != "exact"
        if is_alike and images[sibling].view.camera.size == image.view.camera.size:
            trial[new, LENS] = rows[sibling, LENS]
            break
    error = INLIER_ERROR * max(image.view.camera.size)
    trial[new], count = locate(table[:, :3], table[:, 3:], trial[new], error, zooms_to_try(image))
    if count < MIN_SHARED_POINTS:
        return None
    if len(_photos_in(used)) > FEW_PHOTOS:
        used = {pair: found for pair, found in used.items() if partners & {*pair}}
        held = held | ({*_photos_in(used)} - partners)
    trial, _ = adjust(images, trial, _sightings(used | fresh), 4.0, ROUGH_CELLS, steps=6, held=held)
    fresh = {pair: found for pair, found in fresh.items() if _fits(found, trial[[*pair]])}
    return (trial, fresh) if fresh else None


def _fits(found: Link, rows: TwoRows) -> bool:
    """A link between two copies of a repeated pattern does not."""
    kept = agreeing(found.patches, rows, found.noise)
    return sum(map(len, kept)) >= MIN_AGREEING_SHARE * sum(map(len, found.patches))


def _points(tracks: Tracks, rows: Rows) -> tuple[Float[np.ndarray, " count"], Float[np.ndarray, "count 3"]]:
    """The keys of the cells that have a finite depth, and their points."""
    inverse_depths, own = tracks.triangulate(rows[tracks.cameras])[0], rows[tracks.cameras[0]]
    pixels, inverse_depths = tracks.pixels[inverse_depths > 0], inverse_depths[inverse_depths > 0]
    return cell_keys(pixels), own[POSITION] + rays_of(own, pixels) / inverse_depths[:, None]


def _in_first_frame(rows: Rows, first: int, matches: Mapping[Pair[int], Matches]) -> Rows:
    """At the scale that gives the matches the usual median depth."""
    inverse_depths = []
    for pair, found in matches.items():
        alike = Patches(found, np.tile(np.eye(2), (len(found), 1, 1)))
        inverse_depths.append(Tracks(0, {(0, 1): alike}).triangulate(rows[[*pair]])[0])
    inverse_depths = np.concatenate(inverse_depths)
    scale = MEDIAN_DEPTH * np.median(inverse_depths[inverse_depths > 0])
    turn, origin = rotation_of(rows[first]).T, rows[first, POSITION]
    return np.stack([moved(row, turn @ rotation_of(row), scale * turn @ (row[POSITION] - origin)) for row in rows])


def _sightings(links: Links) -> Sightings:
    return {
        ordered: patches
        for pair, found in links.items()
        for ordered, patches in zip((pair, (pair[1], pair[0])), found.patches, strict=True)
    }


def _photos_in(links: Links) -> list[int]:
    return sorted({index for pair in links for index in pair})
