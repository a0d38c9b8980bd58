"""These functions rearrange a conversation into a shape that a strict chat template accepts."""

from finetune_engine.data.records import Message


def split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Turn each reply with several tool calls into one reply for each call, followed by that call's result."""
    reshaped: list[Message] = []
    remaining = messages[::-1]
    while remaining:
        message = remaining.pop()
        if len(calls := message.get("tool_calls", [])) < 2:
            reshaped.append(message)
            continue
        results = []
        while remaining and remaining[-1]["role"] == "tool":
            results.append(remaining.pop())
        for call in calls:
            reshaped.append(message | {"tool_calls": [call]})
            reshaped += [result for result in results if result.get("tool_call_id") == call["id"]]
            results = [result for result in results if result.get("tool_call_id") != call["id"]]
            message = {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": ""}
        reshaped += results
    return reshaped


def join_doubled_turns(messages: list[Message]) -> list[Message]:
    """Join consecutive messages of one speaker. A trained reply is never joined with an untrained one."""
    reshaped = messages[:1]
    for message in messages[1:]:
        previous = reshaped[-1]
        is_same_speaker = previous["role"] == message["role"] != "tool"
        if is_same_speaker and "tool_calls" not in previous and previous.get("weight") == message.get("weight"):
            texts = {
                key: "\n\n".join(filter(None, (previous.get(key), message.get(key))))
                for key in ("content", "reasoning_content")
                if key in previous
            }
            reshaped[-1] = message | texts
        else:
            reshaped.append(message)
    return reshaped


def open_with_a_user_turn(messages: list[Message]) -> list[Message]:
    """Put an empty user turn before an assistant's greeting."""
    first = next((index for index, message in enumerate(messages) if message["role"] != "system"), None)
    if first is None or messages[first]["role"] != "assistant":
        return messages
    return [*messages[:first], {"role": "user", "content": ""}, *messages[first:]]


def drop_text_beside_calls(messages: list[Message]) -> list[Message]:
    """Remove the text of each reply that calls a tool and is followed by more of the conversation."""
    return [
        *(message | {"content": ""} if "tool_calls" in message else message for message in messages[:-1]),
        *messages[-1:],
    ]
