"""Each real client, pointed at the stand-in, and the same question asked through any of them."""

import asyncio
from functools import cache

from pytest import importorskip, skip

SYSTEM, QUESTION = "Be brief.", "Where is order 7?"
TEMPERATURE, MAX_TOKENS = 0.5, 200
SCHEMA = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}
TOOL = {"name": "find_order", "description": "Find an order.", "parameters": SCHEMA}
MODELS = {
    "bedrock": "amazon.nova-pro-v1:0",
    "bedrock invoke": "anthropic.claude-3-haiku-20240307-v1:0",
    "bedrock text": "meta.llama3-8b-instruct-v1:0",
    **dict.fromkeys(("gemini", "gemini text"), "gemini-2.5-flash"),
}
"""These clients need a name that they know. The others ask for `tiny`."""

_AZURE = {"api_version": "2025-01-01", "api_key": "dummy"}
_AWS = {"region_name": "us-east-1", "aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}


@cache
def _boto(service, url):
    return importorskip("boto3").client(service, endpoint_url=url, **_AWS)


def langchain_model(api, url, **options):
    options = {"model": MODELS.get(api, "tiny"), "temperature": TEMPERATURE} | options
    hosted = {"base_url": url, "api_key": "dummy", "max_tokens": MAX_TOKENS, "max_retries": 0} | options
    if api in ("openai", "responses"):
        return importorskip("langchain_openai").ChatOpenAI(
            stream_usage=True, use_responses_api=api == "responses", **hosted
        )
    if api == "openai text":
        return importorskip("langchain_openai").OpenAI(**hosted)
    if api == "azure":
        return importorskip("langchain_openai").AzureChatOpenAI(
            azure_endpoint=url, stream_usage=True, max_tokens=MAX_TOKENS, **_AZURE, **options
        )
    if api == "anthropic":
        return importorskip("langchain_anthropic").ChatAnthropic(**hosted)
    if api == "gemini":
        return importorskip("langchain_google_genai").ChatGoogleGenerativeAI(vertexai=False, **hosted)
    if api == "anthropic text":
        return importorskip("langchain_anthropic").AnthropicLLM(**hosted)
    if api == "gemini text":
        return importorskip("langchain_google_genai").GoogleGenerativeAI(vertexai=False, **hosted)
    if api.startswith("bedrock"):
        aws = importorskip("langchain_aws")
        options |= {"client": _boto("bedrock-runtime", url), "bedrock_client": _boto("bedrock", url)}
        options |= {"region_name": "us-east-1", "max_tokens": MAX_TOKENS}
        if api == "bedrock text":
            return aws.BedrockLLM(**options)
        return (aws.ChatBedrockConverse if api == "bedrock" else aws.ChatBedrock)(
            disable_streaming=False, **options
        )
    ollama = importorskip("langchain_ollama")
    cls = ollama.OllamaLLM if api == "ollama text" else ollama.ChatOllama
    return cls(base_url=url, num_predict=MAX_TOKENS, reasoning=True, **options)


@cache
def pydantic_ai_model(api, url, name=None):
    def load(path):
        module, _, name = path.rpartition(".")
        return getattr(importorskip(f"pydantic_ai.{module}", exc_type=ImportError), name)

    name = name or MODELS.get(api, "tiny")
    where = {"base_url": url, "api_key": "dummy"}
    if api == "anthropic":
        return load("models.anthropic.AnthropicModel")(
            name, provider=load("providers.anthropic.AnthropicProvider")(**where)
        )
    if api == "gemini":
        if not hasattr(importorskip("google.genai.types").FinishReason, "CONTINUATION"):
            skip("PydanticAI needs a newer google-genai than the oldest LangChain allows")
        return load("models.google.GoogleModel")(
            name, provider=load("providers.google.GoogleProvider")(**where)
        )
    if api == "bedrock":
        provider = load("providers.bedrock.BedrockProvider")(bedrock_client=_boto("bedrock-runtime", url))
        return load("models.bedrock.BedrockConverseModel")(name, provider=provider)
    if api == "azure":
        provider = load("providers.azure.AzureProvider")(azure_endpoint=url, **_AZURE)
    elif api == "ollama":
        provider = load("providers.ollama.OllamaProvider")(**where)
    else:
        client = importorskip("openai").AsyncOpenAI(max_retries=0, **where)
        provider = load("providers.openai.OpenAIProvider")(openai_client=client)
    cls = "OpenAIResponsesModel" if api == "responses" else "OpenAIChatModel"
    return load(f"models.openai.{cls}")(name, provider=provider)


def through_langchain(api, url, stream):
    model = _cached_langchain_model(api, url)
    if api.endswith("text"):
        question = QUESTION
    else:
        model, question = model.bind_tools([TOOL]), [("system", SYSTEM), ("user", QUESTION)]
    list(model.stream(question)) if stream else model.invoke(question)


_cached_langchain_model = cache(langchain_model)


def through_pydantic_ai(api, url, stream):
    from pydantic_ai import Agent, ExternalToolset, ToolDefinition

    tool = ToolDefinition(name=TOOL["name"], description=TOOL["description"], parameters_json_schema=SCHEMA)
    settings = {"temperature": TEMPERATURE, "max_tokens": MAX_TOKENS}
    agent = Agent(
        pydantic_ai_model(api, url),
        instructions=SYSTEM,
        toolsets=[ExternalToolset([tool])],
        model_settings=settings,
    )

    async def one_request():
        async with agent.iter(QUESTION) as run:
            node = await run.next(run.next_node)
            if stream:
                async with node.stream(run.ctx) as events:
                    async for _ in events:
                        pass
            else:
                await run.next(node)

    asyncio.run(one_request())


@cache
def openai_client(api, url):
    openai = importorskip("openai")
    if api == "azure":
        return openai.AzureOpenAI(azure_endpoint=url, max_retries=0, **_AZURE)
    return openai.OpenAI(base_url=url, api_key="dummy", max_retries=0)


def through_the_client(api, url, stream):
    client, options = openai_client(api, url), {"model": "tiny", "temperature": TEMPERATURE, "stream": stream}
    if api == "responses":
        tools = [{"type": "function", **TOOL}]
        reply = client.responses.create(
            instructions=SYSTEM, input=QUESTION, tools=tools, max_output_tokens=MAX_TOKENS, **options
        )
    elif api == "openai text":
        reply = client.completions.create(prompt=QUESTION, max_tokens=MAX_TOKENS, **options)
    else:
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
        tools = [{"type": "function", "function": TOOL}]
        reply = client.chat.completions.create(
            messages=messages, tools=tools, max_completion_tokens=MAX_TOKENS, **options
        )
    if stream:
        list(reply)
