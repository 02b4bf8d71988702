"""Runs, model calls, tool calls, retrievals and graph nodes. Each takes facts from `tracing.records`.

`Operation` describes the life that they share.
"""

from bagtag.tracing.current import adopted_by, current_model_call, current_run, in_model_call, is_current
from bagtag.tracing.operations.base import Operation
from bagtag.tracing.operations.models import ModelCall
from bagtag.tracing.operations.runs import Run
from bagtag.tracing.operations.steps import NodeStep, Step
from bagtag.tracing.operations.tools import RetrievalCall, ToolExecution

__all__ = [
    "ModelCall",
    "NodeStep",
    "Operation",
    "RetrievalCall",
    "Run",
    "Step",
    "ToolExecution",
    "adopted_by",
    "current_model_call",
    "current_run",
    "in_model_call",
    "is_current",
]
