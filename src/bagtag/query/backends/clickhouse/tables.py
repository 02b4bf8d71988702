"""The tables that usage is added up from: `spans`, `owned` and `requests`.

They restate the rules of `bagtag.analysis` in SQL, and one test suite holds both to the same answers. SQL
cannot cheaply walk up a tree of spans, so these look at a span's parent and at its times instead.
"""

from bagtag import names
from bagtag.analysis import calls
from bagtag.analysis.calls import Tokens
from bagtag.analysis.spans import TENANT
from bagtag.query.backends.clickhouse.sql import FAILED, NOTABLE, REQUEST_ID, Parameters, attribute, one_of
from bagtag.query.model import Filters

# Langfuse's handler reports counts that do not overlap, in a JSON object. These match its keys.
_LANGFUSE_KEYS = {
    "input": "^(input|prompt|cache_)",
    "output": "^(output|completion)",
    "cache_read": "^((input|prompt).*(cache_read|cached)|cache_read)",
    "cache_write": "^(input.*|prompt.*|)cache_(creation|write)",
    "reasoning": "^(output|completion).*reasoning",
}
_ENDINGS_EXAMINED = 50
"""How many of a request's latest bad endings decide its outcome. One endless request may have thousands."""


def with_clause(filters: Filters, bound: Parameters, candidates: str, conditions: list[str]) -> str:
    """`candidates` chooses the spans to read, and some span of a request must meet each of `conditions`."""
    return f"""
        WITH spans AS ({_spans(candidates, conditions)}),
        owned AS ({_OWNED}),
        requests AS ({_requests(filters, bound, len(conditions))})
    """


def _first_of(aliases: tuple[str, ...]) -> str:
    return f"arrayFirst(text -> text != '', [{', '.join(map(attribute, aliases))}])"


def _tokens(field: str) -> str:
    counts = ", ".join(f"toUInt32OrZero({attribute(name)})" for name in calls.TOKEN_NAMES[field])
    by_langfuse = f"arraySum(pair -> pair.2 * match(pair.1, '{_LANGFUSE_KEYS[field]}'), langfuse_usage)"
    return f"if(greatest({counts}) > 0, greatest({counts}), {by_langfuse}) AS {field}_tokens"


def _spans(candidates: str, conditions: list[str]) -> str:
    """Each span of the candidate requests once, with the few facts that totals need. Times are in µs."""
    return f"""
        WITH JSONExtractKeysAndValues(
            {attribute("langfuse.observation.usage_details")}, 'UInt32'
        ) AS langfuse_usage
        SELECT
            {REQUEST_ID} AS request_id,
            cityHash64(TraceId) AS trace,
            cityHash64(TraceId, SpanId) AS span,
            if(ParentSpanId = '', 0, cityHash64(TraceId, ParentSpanId)) AS parent,
            arrayMap((t, s) -> cityHash64(t, s), Links.TraceId, Links.SpanId) AS links,
            SpanName AS name,
            intDiv(toUnixTimestamp64Nano(Timestamp), 1000) AS started,
            intDiv(toUnixTimestamp64Nano(Timestamp) + greatest(toInt64(Duration), 0), 1000) AS ended,
            {FAILED} AS failed,
            {NOTABLE} AS notable,
            {attribute(names.USER_ID)} AS user,
            {attribute(names.PAUSED_USER_ID)} AS paused_user,
            {attribute(names.SESSION_ID)} AS session,
            {attribute(TENANT)} AS tenant,
            {attribute(names.AGENT_ID)} AS agent,
            {attribute(names.TOOL_NAME)} AS tool,
            {attribute(names.OPERATION)} AS operation,
            operation != '' OR mapContains(SpanAttributes, '{names.NODE}') AS is_step,
            {attribute(names.RUN_OUTCOME)} AS run_outcome,
            {attribute(names.REQUEST_OUTCOME)} AS verdict,
            {_first_of(calls.MODEL_NAMES)} AS model,
            {_first_of(calls.PROVIDER_NAMES)} AS provider,
            {_first_of(calls.TIER_NAMES)} AS tier,
            {", ".join(map(_tokens, Tokens._fields))},
            hasAny(mapKeys(SpanAttributes), {one_of({*calls.USAGE_NAMES, names.FROM_CACHE})}) AS has_usage,
            input_tokens + output_tokens > 0 AS has_tokens,
            has({one_of(calls.TOTALLING_OPERATIONS)}, operation) AS is_total,
            NOT has_tokens AND has({one_of(names.MODEL_OPERATIONS)}, operation) AS is_silent_call,
            CAST([{", ".join(conditions)}], 'Array(UInt8)') AS conditions_met
        FROM otel_traces WHERE {candidates}
        LIMIT 1 BY span
    """


# Callers choose request ids, so one id may stand for several requests. Each span gets its request's owner:
# the paused user for a resume under the same id, else its own user, else the only user in its trace.
_OWNED = """
    SELECT
        *,
        (
            request_id,
            owner,
            multiIf(
                owner = '', '',
                tenant != '' AND NOT resumed_by_another, tenant,
                maxIf(tenant, NOT resumed_by_another) OVER (PARTITION BY request_id, owner)
            )
        ) AS request,
        parent IN (SELECT span FROM spans) AS has_parent,
        -- Of the spans that report one call, the innermost counts.
        -- An agent's total counts only if no call in its trace has tokens.
        (
            has_tokens
            AND (NOT is_total OR NOT trace_has_calls)
            AND span NOT IN (SELECT parent FROM spans WHERE has_tokens)
        ) OR (
            is_silent_call
            AND span NOT IN (SELECT parent FROM spans WHERE has_tokens OR is_silent_call)
            AND parent NOT IN (SELECT span FROM spans WHERE has_tokens AND NOT is_total)
        ) AS is_call
    FROM (
        SELECT
            *,
            max(has_tokens AND NOT is_total) OVER (PARTITION BY request_id, trace) AS trace_has_calls,
            max(paused_user) OVER (PARTITION BY request_id, trace, user) AS pauser,
            pauser != '' AND has(groupUniqArray(100)(user) OVER (PARTITION BY request_id), pauser)
                AS resumed_by_another,
            groupUniqArrayIf(2)(user, user != '') OVER (PARTITION BY request_id, trace) AS trace_users,
            multiIf(
                resumed_by_another, pauser, user != '', user, length(trace_users) = 1, trace_users[1], ''
            ) AS owner
        FROM spans
    )
"""

# `tree` holds a request's spans, `e` is one that ended badly, and `s` is any other.
_IS_INSIDE_RUN = """
    s.is_run AND s.trace = e.trace AND s.parent != e.parent AND s.parent != e.span
    AND s.started <= e.started AND e.started < s.ended
"""
_IS_RESUMED = "s.is_run AND has(s.links, e.span)"
_IS_TRIED_AGAIN = """
    e.ending NOT IN ('interrupted', 'resumed') AND s.started > e.ended
    AND (s.name = e.name OR (e.is_verdict AND s.trace != e.trace))
"""
# The application's own span speaks for the request only if it is around a run, or there is no run.
_SPEAKS_FOR_REQUEST = """
    e.is_run OR e.is_verdict OR (
        NOT arrayExists(s -> s.is_verdict AND s.ending = 'cancelled', bad_endings) AND (
            e.ending = 'unfinished'
            OR NOT arrayExists(s -> s.is_run, tree)
            OR arrayExists(s -> s.is_run AND s.trace = e.trace AND s.started >= e.started, tree)
        )
    )
"""
_OUTCOME = f"""
    arraySlice(
        arrayReverseSort(e -> e.started, arrayFilter(e -> e.ending != 'completed', tree)),
        1, {_ENDINGS_EXAMINED}
    ) AS bad_endings,
    arrayFilter(
        e -> ({_SPEAKS_FOR_REQUEST})
            AND NOT arrayExists(s -> ({_IS_INSIDE_RUN}) OR ({_IS_RESUMED}) OR ({_IS_TRIED_AGAIN}), tree),
        bad_endings
    ) AS standing,
    arrayFirst(
        word -> word = 'completed' OR has(arrayMap(e -> e.ending, standing), word),
        ['failed', 'unfinished', 'interrupted', 'resumed', 'cancelled', 'completed']
    ) AS outcome
"""


def _ending(filters: Filters) -> str:
    """The outcome that a span would give its request."""
    # Finding the resumes in other requests takes another pass, which only these two filters need.
    was_resumed = "false"
    if filters.outcome in ("interrupted", "resumed"):
        was_resumed = f"""span IN (
            SELECT arrayJoin(arrayMap((t, s) -> cityHash64(t, s), Links.TraceId, Links.SpanId))
            FROM otel_traces
            WHERE {attribute(names.RUN_MODE)} = 'resume'
                AND Timestamp >= (SELECT fromUnixTimestamp64Micro(min(started)) FROM spans)
        )"""
    return f"""multiIf(
        run_outcome = 'interrupted' AND {was_resumed}, 'resumed',
        run_outcome != '', run_outcome,
        verdict != '', verdict,
        has_parent, 'completed',
        is_step AND parent != 0, 'unfinished',
        failed, 'failed',
        'completed'
    )"""


def _requests(filters: Filters, bound: Parameters, conditions: int) -> str:
    """One row for each request that meets the filters."""
    having = [f"max(conditions_met[{number + 1}])" for number in range(conditions)]
    if filters.since:
        having.append(f"request_start >= toUnixTimestamp64Micro({bound.time(filters.since)})")
    if filters.until:
        having.append(f"request_start < toUnixTimestamp64Micro({bound.time(filters.until)})")
    if filters.outcome:
        having.append(f"outcome = {bound.text(filters.outcome)}")
    if filters.notable:
        having.append("max(notable)")
    return f"""
        SELECT
            request,
            request.2 AS request_user,
            argMinIf(tenant, started, tenant != '' AND NOT resumed_by_another) AS request_tenant,
            argMinIf(session, started, session != '' AND NOT resumed_by_another) AS request_session,
            min(started) AS request_start,
            intervalLengthSum(started, ended) AS request_time,
            countIf(is_call) AS request_calls,
            groupArray(CAST(
                (
                    trace, span, parent, links, cityHash64(name), started, ended,
                    run_outcome != '', verdict != '', {_ending(filters)}
                ),
                'Tuple(
                    trace UInt64, span UInt64, parent UInt64, links Array(UInt64), name UInt64,
                    started Int64, ended Int64, is_run UInt8, is_verdict UInt8, ending String
                )'
            )) AS tree,
            {_OUTCOME}
        FROM owned GROUP BY request HAVING {" AND ".join(having) or "true"}
    """
