"""All that the toy framework needs, beside its row in the registry."""

from functools import partial

from bagtag.tracing import wrappers
from bagtag.tracing.operations import Run
from bagtag.tracing.records import RunInfo


def install(patches):
    wrappers.trace(patches, "tests.tracing.toy:Toy.ask", partial(_begin, False))
    stream = wrappers.stream_object(ends_with=["text"])
    wrappers.trace(patches, "tests.tracing.toy:Toy.stream", partial(_begin, True), stream)


def _begin(streaming, toy, args, kwargs):
    question = wrappers.argument(args, kwargs, 0, "question")
    return Run(RunInfo(name=toy.name, framework="toy", streaming=streaming, input=lambda: question))
