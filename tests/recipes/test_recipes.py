"""Each section of docs/recipes.md, saved as `recipe.py`, and a program that uses it on the real library."""

import re
from importlib.util import find_spec

import pytest

from bagtag import query
from tests.support.manual import blocks
from tests.support.processes import ROOT, free_port, run_python, serving
from tests.support.programs import require

_, *_PARTS = re.split(r"^## (.*)\n", (ROOT / "docs/recipes.md").read_text(), flags=re.M)
SECTIONS = dict(zip(_PARTS[::2], _PARTS[1::2], strict=True))

NO_REPORTING = {
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "STREAMLIT_BROWSER_GATHER_USAGE_STATS": "false",
}


@pytest.fixture
def use(tmp_path):
    """Runs `program` beside a section's recipe, and returns the words that it printed."""

    def use(section, library, program, *args):
        if find_spec(library) is None:
            pytest.skip(f"{library} is not installed")
        (tmp_path / "recipe.py").write_text("\n".join(blocks(SECTIONS[section])))
        settings = NO_REPORTING | {"BAGTAG_DB": tmp_path / "spans.db", "HOME": tmp_path}
        done = run_python(program, *args, cwd=tmp_path, **settings)
        assert "bagtag failed" not in done.stderr
        return done.stdout.split()

    return use


@pytest.fixture
def redis_port(tmp_path):
    if find_spec("rq") is None:
        pytest.skip("the queues' libraries are not installed")
    port = free_port()
    with serving(require("redis-server"), "--bind", "127.0.0.1", "--port", port, port=port, cwd=tmp_path):
        yield port


def users_with_spans(folder):
    return {each.user_id for each in query.search(url=str(folder / "spans.db")) if each.span_count > 1}


def test_every_section_has_a_test():
    missing = [name for name in SECTIONS if f"test_{name.lower().replace(' ', '_')}" not in globals()]
    assert missing == []


def test_crewai(use, tmp_path):
    program = """
        import bagtag, crewai, recipe
        from crewai.tools import tool

        @tool
        def whoami() -> str:
            "Say who is asking."
            return f"<{bagtag.current().user_id}>"

        class Scripted(crewai.BaseLLM):
            def call(self, messages, *args, **kwargs):
                said = messages[-1]["content"] + messages[-2]["content"]
                for user in ("alice", "bob"):
                    if f"<{user}>" in said:
                        return f"Final Answer: {user}"
                return "Action: whoami\\nAction Input: {}"

        for user in ("alice", "bob"):
            model = Scripted(model="scripted")
            agent = crewai.Agent(role="clerk", goal="help", backstory="-", llm=model, tools=[whoami])
            task = crewai.Task(description="Who am I?", expected_output="a name", agent=agent)
            print(recipe.kick_off(crewai.Crew(agents=[agent], tasks=[task]), user).raw)
    """
    assert [word for word in use("CrewAI", "crewai", program) if word in ("alice", "bob")] == ["alice", "bob"]
    assert users_with_spans(tmp_path) == {"alice", "bob"}


def test_llamaindex(use, tmp_path):
    program = """
        import asyncio, bagtag, recipe
        from llama_index.core.agent.workflow import FunctionAgent
        from llama_index.core.llms import ChatMessage
        from llama_index.core.base.llms.types import ToolCallBlock
        from llama_index.core.llms.mock import MockFunctionCallingLLM

        def whoami() -> str:
            "Say who is asking."
            return bagtag.current().user_id

        def reply(messages, **options):
            if messages[-1].role == "tool":
                return ChatMessage(role="assistant", content=messages[-1].content)
            call = ToolCallBlock(tool_call_id="c-1", tool_name="whoami", tool_kwargs={})
            return ChatMessage(role="assistant", blocks=[call])

        async def main():
            agent = FunctionAgent(tools=[whoami], llm=MockFunctionCallingLLM(response_generator=reply))
            print(*await asyncio.gather(*(recipe.ask(agent, user, "Who am I?") for user in ("alice", "bob"))))

        asyncio.run(main())
    """
    assert use("LlamaIndex", "llama_index", program) == ["alice", "bob"]
    assert users_with_spans(tmp_path) == {"alice", "bob"}


def test_claude_agent_sdk(use):
    program = """
        import asyncio, functools, json, bagtag, recipe
        import claude_agent_sdk as sdk

        @sdk.tool("whoami", "Say who is asking.", {})
        async def whoami(arguments):
            return {"content": [{"type": "text", "text": bagtag.current().user_id}]}

        def to_server(number, method, **params):
            message = {"jsonrpc": "2.0", "id": number, "method": method, "params": params}
            request = {"subtype": "mcp_message", "server_name": "desk", "message": message}
            return {"type": "control_request", "request_id": method, "request": request}

        class Program(sdk.Transport):
            "Answers as the Claude program would if its model called the tool once."

            def __init__(self):
                self.out = asyncio.Queue()

            async def write(self, line):
                sent = json.loads(line)
                if sent["type"] == "control_request":
                    done = {"subtype": "success", "request_id": sent["request_id"], "response": {}}
                    reply = {"type": "control_response", "response": done}
                elif sent["type"] == "user":
                    hello = dict(protocolVersion="2025-06-18", clientInfo={"name": "claude", "version": "1"})
                    reply = to_server(1, "initialize", capabilities={}, **hello)
                elif sent["response"]["request_id"] == "initialize":
                    reply = to_server(2, "tools/call", name="whoami", arguments={})
                else:
                    text = sent["response"]["response"]["mcp_response"]["result"]["content"][0]["text"]
                    reply = dict(type="result", subtype="success", result=text, is_error=False)
                    reply |= dict(duration_ms=1, duration_api_ms=1, num_turns=1, session_id="s")
                self.out.put_nowait(reply)

            async def read_messages(self):
                while True:
                    yield await self.out.get()

            async def connect(self): ...
            async def close(self): ...
            async def end_input(self): ...
            def is_ready(self): return True

        async def main():
            recipe.ClaudeSDKClient = lambda options: sdk.ClaudeSDKClient(options, Program())
            server = sdk.create_sdk_mcp_server("desk", tools=[whoami])
            options = sdk.ClaudeAgentOptions(mcp_servers={"desk": server})
            asking = (recipe.ask(options, user, "Hi") for user in ("alice", "bob"))
            for messages in await asyncio.gather(*asking):
                print(messages[-1].result)

        asyncio.run(main())
    """
    assert use("Claude Agent SDK", "claude_agent_sdk", program) == ["alice", "bob"]


def test_gradio(use):
    program = """
        import sys, gradio_client, recipe

        options = dict(server_name="127.0.0.1", server_port=int(sys.argv[1]), prevent_thread_lock=True)
        _, url, _ = recipe.demo.launch(auth=lambda user, word: True, ssr_mode=False, quiet=True, **options)
        for user in ("alice", "bob"):
            client = gradio_client.Client(url, auth=(user, "-"), verbose=False, analytics_enabled=False)
            print(client.predict("Hi"))
            client.close()
        recipe.demo.close(verbose=False)
    """
    assert use("Gradio", "gradio", program, free_port()) == ["Hello,", "alice", "Hello,", "bob"]


def test_streamlit(use):
    program = """
        import os
        from streamlit.testing.v1 import AppTest

        for browser in range(2):
            app = AppTest.from_file(os.path.abspath("recipe.py"), default_timeout=60).run()
            for turn in range(2):
                print(app.chat_input[0].set_value("Hi").run().markdown[0].value.split()[-1])
    """
    first, again, second, _ = use("Streamlit", "streamlit", program)
    assert first == again != second


def test_arq(use, redis_port):
    program = """
        import asyncio, sys, arq, bagtag, recipe

        async def main():
            redis = await arq.create_pool(arq.connections.RedisSettings("127.0.0.1", int(sys.argv[1])))
            with bagtag.request(user_id="alice"):
                first = await recipe.enqueue(redis)
            second = await recipe.enqueue(redis)
            with bagtag.request(user_id="whoever-started-the-worker"):
                await arq.Worker([recipe.send_receipt], redis_pool=redis, burst=True, poll_delay=0.01).main()
            print(await first.result(), await second.result())

        asyncio.run(main())
    """
    assert use("arq", "arq", program, redis_port) == ["alice", "None"]


def test_dramatiq(use, redis_port):
    program = """
        import sys, bagtag, dramatiq
        from dramatiq.brokers.redis import RedisBroker

        dramatiq.set_broker(broker := RedisBroker(host="127.0.0.1", port=int(sys.argv[1])))
        import recipe

        (worker := dramatiq.Worker(broker, worker_threads=1, worker_timeout=50)).start()
        with bagtag.request(user_id="alice"):
            recipe.enqueue()
        broker.join("default")
        recipe.enqueue()
        broker.join("default")
        worker.stop()
    """
    assert use("Dramatiq", "dramatiq", program, redis_port) == ["alice", "None"]


def test_rq(use, redis_port):
    program = """
        import sys, bagtag, recipe, redis, rq

        queue = rq.Queue(connection=redis.Redis("127.0.0.1", int(sys.argv[1])))
        with bagtag.request(user_id="alice"):
            first = recipe.enqueue(queue)
        second = recipe.enqueue(queue)
        rq.Worker([queue], connection=queue.connection).work(burst=True, logging_level="ERROR")
        print(first.return_value(), second.return_value())
    """
    assert use("RQ", "rq", program, redis_port) == ["alice", "None"]
