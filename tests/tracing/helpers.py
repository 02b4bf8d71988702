"""Small runs and calls, made straight from records."""

from contextlib import contextmanager

from bagtag.tracing.operations import ModelCall, Run, ToolExecution
from bagtag.tracing.records import (
    Message,
    Messages,
    ModelRequest,
    ModelResponse,
    RunInfo,
    Text,
    ToolCall,
    ToolResult,
    Usage,
)


def said(role, text):
    return Message(role, [Text(text)])


def history(*messages):
    return Messages(messages, lambda message: [message])


@contextmanager
def during(operation, result=None):
    try:
        yield operation
    except BaseException as error:
        operation.end(error)
        raise
    operation.end(None, result)


def run(name="support", **facts):
    return during(Run(RunInfo(name=name, framework="toy", **facts)))


def chat(question="Hi", answer="Hello", tokens=(10, 5), **placement):
    request = ModelRequest("m-1", "openai", messages=history(said("user", question)))
    response = ModelResponse("m-1-2027", usage=Usage(*tokens), messages=lambda: [said("assistant", answer)])
    return during(ModelCall(request, **placement), response)


def tool(arguments=None, result=None, **placement):
    call = ToolCall("work", "call-1", lambda: arguments)
    return during(ToolExecution(call, **placement), ToolResult(lambda: result))
