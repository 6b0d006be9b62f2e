"""Commands that write weight files."""

from pathlib import Path

from macsplat_ns.errors import InputError
from macsplat_ns.formats.writing import Output


def export_weights(
    load_config: Path, output: Path, weights: str | None = None, semantics: str | None = None, overwrite: bool = False
) -> None:
    """Write what a run trained as one file, without the optimiser's state or the frozen weights.

    Args:
        load_config: The run's config.yml.
        output: The .safetensors file to write.
        weights: The hub name or path at which the file's users will find the frozen MASt3R. By default, the run's.
        semantics: The same for DINO.
        overwrite: Replace an earlier export of that name.
    """
    from macsplat_ns.network.settings import absolute_if_local
    from macsplat_ns.network.weights.trained import TrainedWeights

    destination = checked_destination(output, overwrite)
    located = (source and absolute_if_local(source) for source in (weights, semantics))
    trained = TrainedWeights.of_run(load_config).needing(*located)
    with destination.staged() as new:
        trained.save(new / output.name)
    print(f"Wrote {output}")


def train_mender(
    data: Path,
    output: Path,
    weights: Path | None = None,
    pairs: int = 500,
    steps: int = 4800,
    overwrite: bool = False,
) -> None:
    """Train the part of the lite method that mends stereo's depth, from scratch and against true depth.

    Args:
        data: A data set with depth, such as `mac-splat rooms --varied` writes.
        output: The .safetensors file to write.
        weights: The lite weights whose head the new file gets. By default, those in this package.
        pairs: How many pairs to run stereo on first. Each takes about a second, and 1 MB of memory.
        steps: Of four views each.
        overwrite: Replace an earlier file of that name.
    """
    import torch

    from macsplat_ns.data.datasets import read_splits
    from macsplat_ns.data.sampling import Sampler, load_sample
    from macsplat_ns.geometry.views import as_pair
    from macsplat_ns.network.building import SHIPPED_WEIGHTS
    from macsplat_ns.network.lite.mender import DepthMender
    from macsplat_ns.network.lite.mender_training import OVERLAP, SIDES, example_of, training_steps
    from macsplat_ns.network.weights.trained import TrainedWeights
    from macsplat_ns.progress import track

    if min(pairs, steps) < 1:
        raise InputError(f"--pairs and --steps must be at least 1; got {pairs} and {steps}.")
    destination, trained = checked_destination(output, overwrite), TrainedWeights.read(weights or SHIPPED_WEIGHTS)
    if trained.settings.method != "mac-splat-lite":
        raise InputError(f"{weights} holds weights of {trained.settings.method}, which has no mender.")
    sampler, examples = Sampler(read_splits(data), OVERLAP, target_count=1, targets_between=True), []
    if sampler.trains_on_depth():
        for index in track(range(pairs), pairs, "Running stereo"):
            views = load_sample(sampler.training(0, index), SIDES[index % len(SIDES)]).context
            examples.append(example_of(as_pair(views)))
    if not (examples := [example for example in examples if example is not None]):
        raise InputError(f"The mender needs true depth, and no training pair that was drawn from {data} has any.")
    torch.manual_seed(0)
    mender = DepthMender()
    losses = torch.tensor(list(track(training_steps(mender, examples, steps), steps, "Training the mender")))
    with destination.staged() as new:
        trained.with_mender(mender.state_dict()).save(new / output.name)
    first, last = losses[:100].nanmean(), losses[-100:].nanmean()
    print(f"Wrote {output}, from {len(examples)} pairs. The loss went from {first:.2f} to {last:.2f}.")


def checked_destination(output: Path, overwrite: bool) -> Output:
    if output.suffix != ".safetensors":
        raise InputError(f"The name {output} must end in .safetensors.")
    destination = Output(output.parent, f"weights-{output.stem}", overwrite)
    destination.check([output.name])
    return destination


COMMANDS = {"export-weights": export_weights, "train-mender": train_mender}
