"""`/v1/messages` and `/v1/messages/count_tokens`."""

from functools import partial

from triton_tally.gateway.anthropic.messages import messages_of
from triton_tally.gateway.anthropic.schema import CountTokensRequest, MessagesRequest, ToolDefinition, ToolUseChoice
from triton_tally.gateway.anthropic.writer import MessageWriter, error_response, no_threads
from triton_tally.gateway.core.api import Api, generating, tokenizing
from triton_tally.gateway.core.conversation import Conversation, function_tool
from triton_tally.gateway.core.inputs import check_stops, guide_params
from triton_tally.gateway.core.plan import GenerationPlan, Json, TokenizingPlan
from triton_tally.protocol.errors import refuse
from triton_tally.replies.policy import Function, NamedChoice, ToolChoice
from triton_tally.settings import Settings

_PARAMS = {"stop": "stop_sequences", "stop_words": "stop_sequences"}


def _plan_message(request: MessagesRequest, settings: Settings) -> GenerationPlan:
    if request.compaction is not None:
        raise refuse("compaction", "is not supported (ask the model for a summary in a message)", request.compaction)
    stops = request.stop_sequences
    check_stops("stop_sequences", stops, settings)
    conversation = _conversation(request)
    return GenerationPlan(
        model=request.model,
        prompts=[conversation.inputs(settings) | {"stop": stops or None}],
        user=request.metadata.user_id,
        params=_PARAMS | guide_params("output_config.format", conversation.policy),
        stream=request.stream,
        writer=partial(MessageWriter, request),
    )


def _plan_count(request: CountTokensRequest, settings: Settings) -> TokenizingPlan:
    return _conversation(request).counting_plan(_PARAMS | guide_params("output_config.format", None), {})


def _conversation(request: CountTokensRequest) -> Conversation:
    if request.thread is not None:
        raise no_threads()
    chat = messages_of(request)
    # A last message of the assistant is the start of its answer: Anthropic's prefill.
    prefilled = chat[-1]["role"] == "assistant" and "tool_calls" not in chat[-1]
    if prefilled and len(chat) > 1 and not any(part["text"] for part in chat[-1]["content"]):
        chat, prefilled = chat[:-1], False
    answer_format = request.output_config.format or request.output_format
    return Conversation(
        request=request,
        messages=chat,
        tools=[_chat_tool(tool) for tool in request.tools if tool.is_offered],
        tool_choice=_chat_tool_choice(request.tool_choice),
        parallel_calls=not request.tool_choice.disable_parallel_tool_use,
        answer_schema=answer_format.schema if answer_format else None,
        effort=request.output_config.effort,
        thinks=request.thinking.type != "disabled" if request.thinking else None,
        reasoning_budget=request.thinking.budget_tokens if request.thinking else None,
        max_tokens=request.max_tokens,
        continues=prefilled,
    )


def _chat_tool(tool: ToolDefinition) -> Json:
    if tool.input_schema is None:
        raise refuse("tools", "must each have an input_schema", tool.name)
    return function_tool(tool.name, tool.description, tool.input_schema, tool.strict)


def _chat_tool_choice(choice: ToolUseChoice) -> ToolChoice:
    if choice.type == "tool":
        return NamedChoice(Function(choice.name))
    return "required" if choice.type == "any" else choice.type


API = Api(
    [
        generating("/v1/messages", MessagesRequest, _plan_message),
        tokenizing("/v1/messages/count_tokens", CountTokensRequest, _plan_count),
    ],
    error_response,
)
