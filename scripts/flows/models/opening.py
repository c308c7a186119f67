"""Open whatever MODEL= names, and cut it into the parts that become graphs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from edgeproof.console import chatter_to
from edgeproof.errors import StepError, first_line
from edgeproof.steps.step import Step
from flows.models import detectors, tasks, towers
from flows.models.feeds import feeds_for
from flows.models.generation import Generation
from flows.models.own_module import OwnModule, is_own
from flows.models.parts import Part, Wanted
from flows.models.pretrained import Pretrained
from flows.models.sentences import SentenceModel
from flows.sources import checkpoints

AnyModel = Pretrained | OwnModule


def open_model(step: Step, given: str) -> AnyModel:
    if is_own(given):
        return OwnModule(given, step.log(), step.root)
    source = checkpoints.resolve(given, step.root)
    kind = SentenceModel if tasks.task_of(source) is tasks.EMBEDDING else Pretrained
    return kind(source, step.log())


@contextmanager
def running(model: Any) -> Iterator[None]:
    try:
        with chatter_to(model.log):
            yield
    except (TypeError, ValueError, RuntimeError, IndexError, AttributeError) as error:
        raise StepError(
            f"{model.name} does not run on these inputs ({first_line(error)}). Fix them, or give "
            "the model with cases that it takes, as MODEL=<file>.py:<function>."
        ) from error


def parts_of(model: AnyModel, wanted: Wanted) -> list[Part]:
    if isinstance(model, OwnModule):
        return [model.part(wanted)]
    if model.task is tasks.TWO_TOWERS:
        return towers.parts(model, wanted)
    feeds = feeds_for(model, wanted)
    if model.task is tasks.GENERATION:
        return Generation(model, wanted).parts(feeds)
    if model.task is tasks.DETECTION:
        return [Part("", model.module, feeds, detectors.meanings(model, feeds.example))]
    return [Part("", model.module, feeds, model.meanings, model.library)]
