"""What every head takes and gives."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor, nn

from ..backbones.base import ImageFeatures, join_features
from ..findings import Findings, read_findings
from ..settings import Settings


class Head(nn.Module):
    """A layer on the shared image features. The module `heads.NAME` defines one, as `HEAD`.

    It defines either `predict`, or `names` and `outputs`. Only the second kind can be exported to ONNX.
    """

    needs_grid: ClassVar[bool] = False

    def __init__(self, settings: Settings) -> None:
        super().__init__()

    def parameter_groups(self) -> list[list[nn.Parameter]]:
        """The gradients of each group are clipped apart."""
        return [list(self.parameters())]

    def names(self, settings: Settings) -> Sequence[str]:
        """The `namespace:label` of each tag, or the labels of boxes, that `outputs` refers to."""
        raise NotImplementedError

    def outputs(self, features: ImageFeatures, settings: Settings) -> dict[str, Tensor]:
        """Tensors whose shapes do not depend on what the images show.

        Either `tags`, the probabilities [images, names]; or `boxes` [images, boxes, 4] in unit coordinates,
        with their `scores`, where 0 is no box, and their places among the `names`.
        """
        raise NotImplementedError

    def predict(self, features: ImageFeatures, settings: Settings) -> list[Findings]:
        """One entry for each image."""
        return read_findings(self.outputs(features, settings), self.names(settings))

    def find(self, images: Sequence[ImageFeatures], settings: Settings) -> list[Findings]:
        """`predict`, for the features of single images."""
        # As with the encoder, a CPU is quicker with one large grid at a time.
        singly = not images or (self.needs_grid and images[0].tokens.is_cpu)
        batches = [[image] for image in images] if singly else [images]
        joined = (join_features(batch, with_grid=self.needs_grid) for batch in batches)
        return [findings for features in joined for findings in self.predict(features, settings)]
