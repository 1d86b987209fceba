"""lattice's losses inside a speech model of Hugging Face's transformers."""

import functools
import inspect
from typing import Any, TypeVar

import torch
from torch import Tensor

from lattice._checks import one_of
from lattice.errors import InputError
from lattice.losses.ctc import ctc_loss
from lattice.losses.transducer.durations import tdt_loss
from lattice.losses.transducer.joint.loss import joint_rnnt_loss
from lattice.losses.transducer.rnnt import rnnt_loss

__all__ = ["patch"]

Model = TypeVar("Model", bound=torch.nn.Module)

_PADDING = {
    "ParakeetForRNNT": ("blank_token_id",),
    "ParakeetForTDT": ("pad_token_id",),
    "NemotronAsrStreamingForRNNT": ("blank_token_id", "pad_token_id"),
    "Nemotron3_5AsrForRNNT": ("blank_token_id", "pad_token_id"),
}
"""The transducers, and the entries of their configs that name the padding of `labels`."""

_REDUCTIONS = "mean_volume", "mean_batch", "mean", "sum", "none"


def patch(model: Model) -> Model:
    """Make a CTC, RNN-T or TDT model compute its loss with lattice, and return it.

    The loss keeps its value, and no other model changes. Copies and pickles stay patched, while
    `save_pretrained` writes an ordinary checkpoint. A transducer that is given `labels` in training
    mode uses `joint_rnnt_loss`, and so returns no `logits`.

    >>> from transformers import Wav2Vec2Config, Wav2Vec2ForCTC
    >>> model = patch(Wav2Vec2ForCTC(Wav2Vec2Config(num_hidden_layers=0)))
    >>> model(torch.randn(1, 4000), labels=torch.tensor([[5, 9, -100]])).loss.backward()
    """
    given: Any = model
    name = _known_name(given)
    if given.loss_type and not _is_from(given.loss_function, "transformers.", __name__):
        raise InputError(f"this {name} has a loss_function of its own, which would be lost")
    if name not in _PADDING:
        given.loss_function = _ctc_loss
    elif not isinstance(model, _Patched):
        if "forward" in vars(model):
            raise InputError(
                f"something has wrapped the forward of this {name}: patch the model first, "
                "before a Trainer gets it or accelerate spreads it over devices"
            )
        # Unlike a method of one object, a class also serves its copies and DataParallel's replicas.
        model.__class__ = _patched_class(given.__class__)
    return model


def _is_from(function: object, *modules: str) -> bool:
    return getattr(function, "__module__", "").startswith(modules)


def _known_name(model: Any) -> str:
    """Return the name of the class of transformers whose `forward` the model has."""
    forward = getattr(type(model), "forward", None)
    if _is_from(forward, "transformers.models."):
        name: str = forward.__qualname__.partition(".")[0]  # type: ignore[union-attr]
        if name in _PADDING or (name.endswith("ForCTC") and model.loss_type == "ForCTC"):
            return name
    raise InputError(
        f"patch does not know {type(model).__name__}. It takes a ...ForCTC, "
        f"{', '.join(_PADDING)} of transformers 5.27 or newer, with the forward that it came with. "
        "Patch a model before you wrap it"
    )


def _ctc_loss(
    logits: Tensor,
    labels: Tensor,
    logit_lengths: Tensor,
    blank_token_id: int,
    reduction: str = "mean",
    zero_infinity: bool = False,
    ignore_index: int = -100,
    **_: Any,
) -> Tensor:
    """A CTC model's `loss_function`. Pickles name it."""
    is_label = (labels != ignore_index) & (labels != blank_token_id)
    # A stable sort moves the labels to the front, and does not wait for a GPU as selecting would.
    targets = labels.gather(1, (~is_label).argsort(dim=1, stable=True))
    batch = targets, logit_lengths, is_label.sum(1)
    options = blank_token_id, reduction, zero_infinity
    return ctc_loss(logits.transpose(0, 1), *batch, *options, fused_log_softmax=True)


class _Patched:
    """The first base of a patched transducer's class."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_patched, (type(self).__bases__[1],), super().__reduce_ex__(2)[2]


def _new_patched(original: type) -> object:
    """Pickles name it."""
    return object.__new__(_patched_class(original))


@functools.cache
def _patched_class(original: Any) -> type:
    """It keeps the name, the module and the signature, which transformers reads."""
    signature = inspect.signature(original.forward)
    names = list(signature.parameters)[1:-1]

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        given = dict(zip(names, arguments, strict=False), **options)
        if given.get("labels") is None:
            return original.forward(self, *arguments, **options)
        if (as_dict := given.pop("return_dict", None)) is None:
            as_dict = self.config.return_dict
        output = signature.return_annotation(**_with_labels(self, original.forward, given))
        return output if as_dict else output.to_tuple()

    functools.update_wrapper(forward, original.forward)
    # accelerate undoes its autocast by following `__wrapped__`, and would undo the patch too.
    del vars(forward)["__wrapped__"]
    vars(forward)["__signature__"] = signature
    members = {"forward": forward, "__module__": original.__module__, "__doc__": original.__doc__}
    return type(original.__name__, (_Patched, original), members)


def _with_labels(model: Any, forward: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a transducer's output. `forward` is the one that it came with."""
    labels, tokens = given.pop("labels"), given.pop("decoder_input_ids", None)
    if tokens is None:
        raise InputError("labels need decoder_input_ids, which are the blank and then the labels")
    caches = {name: given.pop(name, None) for name in ("decoder_cache", "use_decoder_cache")}
    if (encoded := given.pop("encoder_outputs", None)) is None:
        encoded = model.get_audio_features(**given, return_dict=True)

    config, frames, mask = model.config, encoded.pooler_output, encoded.get("attention_mask")
    lengths = [frames.shape[1]] * len(frames) if mask is None else mask.sum(1)
    is_label = torch.ones_like(labels, dtype=torch.bool)
    for name in _PADDING[_known_name(model)]:
        is_label &= labels != getattr(config, name)
    counts = is_label.flip(1).cummax(1).values.sum(1)  # Up to the last label.
    durations = getattr(config, "durations", None)
    options: dict[str, Any] = {"blank": config.blank_token_id, "reduction": "none"}
    options |= {"durations": durations, "sigma": given.get("sigma", 0.0)} if durations else {}

    def joiner(left: Tensor, right: Tensor) -> Any:
        return model.joint(encoder_hidden_states=left, decoder_hidden_states=right)

    if model.training:
        kept = "last_hidden_state", "pooler_output", "hidden_states", "attentions"
        fields = {name: encoded.get(name) for name in kept}
        predicted = model.decoder(tokens, cache=caches["decoder_cache"])
        losses = joint_rnnt_loss(frames, predicted, joiner, labels, lengths, counts, **options)
    else:
        known = {"encoder_outputs": encoded, "decoder_input_ids": tokens, **caches}
        fields = dict(forward(model, **known, return_dict=True))
        logits = fields["logits"].view(*frames.shape[:2], tokens.shape[1], -1)
        losses = (tdt_loss if durations else rnnt_loss)(logits, labels, lengths, counts, **options)
    reduction = given.get("reduction", "mean" if durations else "mean_volume")
    return {**fields, "loss": _reduced(losses, counts.to(losses.device), reduction)}


def _reduced(losses: Tensor, counts: Tensor, reduction: str) -> Tensor:
    """The names are NeMo's."""
    if one_of(reduction, "reduction", _REDUCTIONS) == "mean_volume":
        return losses.sum() / counts.sum()
    if reduction == "mean":
        return (losses / counts).mean()
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()
