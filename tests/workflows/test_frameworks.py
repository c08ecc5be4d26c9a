"""Agents of the OpenAI Agents SDK and of LangGraph, with those projects' own packages."""

import http.client
import importlib
import socket
import socketserver
import threading

import pytest
import yaml

from episodes.players import batches_of
from rewards.harness import http_reply
from support.families import tokenizer_of, written
from support.in_process import train_manifest
from support.runs import ROOT, merged
from workflows.inputs import trained_tokens

pytestmark = pytest.mark.slow
each_example = pytest.mark.parametrize("name", ["openai-agents", "langgraph"])

ROWS = [{"prompt": "What is 7 + 5?", "solution": "12"}]
CALL = f"<think>\nI add.\n</think>\n\n{written('qwen3', ('add', {'a': 7, 'b': 5}))}"
ANSWER = "<think>\nDone.\n</think>\n\n12"


@pytest.fixture
def listener():
    """Yields its address, and the first line of each request that it gets."""
    seen = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            seen.append(self.rfile.readline().decode())
            headers = http.client.parse_headers(self.rfile)
            self.rfile.read(int(headers.get("Content-Length", 0)))
            self.wfile.write(http_reply(200, "{}"))

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_address[1]}", seen
        server.shutdown()


@pytest.fixture(autouse=True)
def sent_out(listener, monkeypatch):
    """Makes the listener the proxy, and each framework's target for traces. Gives what has been sent.

    The frameworks have the keys that they need for uploads. Any other host is noted too, and not reached.
    """
    (url, seen), resolve = listener, socket.getaddrinfo

    def resolve_loopback(host, *args, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            seen.append(host)
            raise socket.gaierror("Only loopback may be reached.")
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    environment = dict.fromkeys(("http_proxy", "https_proxy", "LANGSMITH_ENDPOINT", "OPENAI_BASE_URL"), url)
    environment |= {"OPENAI_API_KEY": "made-up", "LANGSMITH_API_KEY": "made-up", "no_proxy": "127.0.0.1"}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    for name in ("OPENAI_AGENTS_DISABLE_TRACING", "LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.delenv(name, raising=False)

    from agents.tracing import set_trace_provider
    from agents.tracing.processors import BackendSpanExporter, BatchTraceProcessor
    from agents.tracing.provider import DefaultTraceProvider
    from langchain_core.tracers.langchain import wait_for_all_tracers
    from langsmith import run_trees, utils

    # Both read their settings once in a process.
    provider = DefaultTraceProvider()
    provider.register_processor(BatchTraceProcessor(BackendSpanExporter(endpoint=f"{url}/traces")))
    set_trace_provider(provider)
    utils.get_env_var.cache_clear()
    monkeypatch.setattr(run_trees, "_CLIENT", None)

    def flushed():
        provider.force_flush()
        wait_for_all_tracers()
        return seen

    yield flushed
    provider.shutdown()
    utils.get_env_var.cache_clear()


@pytest.fixture
def example(tmp_path, monkeypatch):
    def load(name):
        code, run = yaml.safe_load_all((ROOT / f"examples/{name}.yaml").read_text())
        ((file, source),) = code["data"].items()
        assert source in (ROOT / "docs/reference/agents.md").read_text()
        (tmp_path / file).write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return run

    return load


@pytest.fixture
def play_sum(play):
    def played(workflow, answer=ANSWER):
        tokenizer = tokenizer_of("qwen3")
        (episode,), _ = play(
            workflow,
            lambda prompt: answer if "<tool_response>\n12\n" in prompt else CALL,
            ROWS,
            [{"name": "accuracy"}],
            tokenizer=tokenizer,
            tokens=4000,
        )
        assert (episode.error, episode.reward) == (None, 1)
        assert trained_tokens(episode) == [tokenizer.encode(f"{CALL}<|im_end|>{answer}<|im_end|>")]

    return played


@each_example
def test_agent_uses_its_tool_in_one_sequence_and_sends_nothing_out(name, example, play_sum, sent_out):
    play_sum({"name": "custom", "function": example(name)["spec"]["workflow"]["function"]})
    assert sent_out() == []


@pytest.mark.parametrize(
    ("name", "variable", "value", "upload"),
    [
        ("openai-agents", "OPENAI_AGENTS_DISABLE_TRACING", "0", "POST /traces"),
        ("langgraph", "LANGSMITH_TRACING", "true", "POST /runs"),
    ],
)
def test_traces_are_uploaded_if_asked_for(
    name, variable, value, upload, example, play_sum, sent_out, monkeypatch
):
    monkeypatch.setenv(variable, value)
    play_sum({"name": "custom", "function": example(name)["spec"]["workflow"]["function"]})
    assert upload in "".join(sent_out())


@each_example
def test_example_trains(name, example, player, tmp_path, monkeypatch, sent_out):
    small = {"model": {"name": str(player)}, "training": {"maxSteps": 1}, "logging": {"tensorboard": False}}
    monkeypatch.chdir(ROOT / "examples")
    train_manifest(tmp_path / "run", merged(example(name), {"spec": small}))
    (batch,) = batches_of(tmp_path / "run").values()
    assert [(len(each.rewarded), each.error) for each in batch] == [(1, None)] * 8
    assert sent_out() == []


def test_sdks_agent_may_stream_and_have_a_type_of_output(example, play_sum):
    from agents import OpenAIChatCompletionsModel, RunConfig, Runner

    async def flow(task):
        agent = importlib.import_module("sdk_agent").agent.clone(output_type=int)
        settings = RunConfig(model=OpenAIChatCompletionsModel("policy", task.client))
        result = Runner.run_streamed(agent, task.messages, run_config=settings)
        async for _ in result.stream_events():
            pass
        return result.final_output == 12

    example("openai-agents")
    play_sum(flow, '<think>\nDone.\n</think>\n\n{"response": 12}')


def test_graph_of_ones_own_may_stream(example, play_sum):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    async def flow(task):
        tools = [importlib.import_module("graph_agent").add]
        model = ChatOpenAI(model="policy", base_url=task.base_url, api_key=task.api_key, streaming=True)

        async def ask(state):
            return {"messages": [await model.bind_tools(tools).ainvoke(state["messages"])]}

        graph = StateGraph(MessagesState).add_node("ask", ask).add_node("tools", ToolNode(tools))
        graph.add_edge(START, "ask").add_conditional_edges("ask", tools_condition).add_edge("tools", "ask")
        state = await graph.compile().ainvoke({"messages": task.messages})
        return await task.grade(state["messages"][-1].content)

    example("langgraph")
    play_sum(flow)
