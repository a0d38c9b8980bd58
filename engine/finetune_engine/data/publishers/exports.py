"""These readers take what ChatGPT and Label Studio export, and SQuAD's nested files."""

from collections.abc import Iterator

from finetune_engine.data.records import Record, RowError

_SPOKEN_CONTENT = ("text", "multimodal_text")
"""ChatGPT's other kinds of content are its hidden work, such as searches, code and thoughts."""
_ANSWER_TYPES = {"choices": "choices", "textarea": "text", "rating": "rating", "number": "number"}
"""The key that holds the answer in each kind of Label Studio result that concerns the whole text."""


def is_chatgpt_export(record: Record) -> bool:
    nodes = record.get("mapping")
    return isinstance(nodes, dict) and any(isinstance(node, dict) and "message" in node for node in nodes.values())


def read_chatgpt_export(record: Record) -> Iterator[Record]:
    """Read the branch that the user last saw. Edits and regenerated replies make a conversation a tree."""
    nodes = record["mapping"]
    parents = {node.get("parent") for node in nodes.values()}
    key = record.get("current_node") or [key for key in nodes if key not in parents][-1]
    branch = {}
    while key in nodes and key not in branch:
        branch[key] = nodes[key].get("message")
        key = nodes[key].get("parent")
    messages: list[Record] = []
    for message in filter(None, reversed(branch.values())):
        role, content = message["author"]["role"], message["content"]
        is_hidden = (message.get("metadata") or {}).get("is_visually_hidden_from_conversation")
        is_for_a_tool = message.get("recipient") not in (None, "all")
        if role == "tool" or is_hidden or is_for_a_tool or content["content_type"] not in _SPOKEN_CONTENT:
            continue
        if not all(isinstance(part, str) for part in content["parts"]):
            raise RowError("has an image or audio, and only text can be trained on")
        if not (text := "".join(content["parts"])).strip():
            continue
        if messages and messages[-1]["role"] == role == "assistant":  # The hidden work had cut the reply in two.
            text = f"{messages.pop()['content']}\n\n{text}"
        messages.append({"role": role, "content": text})
    yield {"messages": messages}


def is_label_studio(record: Record) -> bool:
    return isinstance(record.get("data"), dict) and isinstance(record.get("annotations"), list)


def read_label_studio(record: Record) -> Iterator[Record]:
    """Read a task with its ground truth, or else its latest annotation. Several answers make a JSON object."""
    annotations = [one for one in record["annotations"] if one.get("result") and not one.get("was_cancelled")]
    if not annotations:
        raise RowError("has not been annotated")
    annotation = [one for one in annotations if one.get("ground_truth")] or annotations
    answers: Record = {}
    for result in annotation[-1]["result"]:
        kind, value = result["type"], result.get("value", {})
        if kind == "labels" and "text" in value:
            answers.setdefault(result["from_name"], []).append({"text": value["text"], "label": value["labels"][0]})
        elif kind in _ANSWER_TYPES:
            answer = value[_ANSWER_TYPES[kind]]
            answers[result["from_name"]] = ", ".join(answer) if isinstance(answer, list) else answer
        else:
            raise RowError(f"has an annotation of type '{str(kind)[:40]}', which cannot be written as a reply")
    data = dict(record["data"])
    texts = [key for key, value in data.items() if isinstance(value, str)]
    if len(texts) == 1 and texts[0] not in ("image", "audio", "video"):
        data["text"] = data.pop(texts[0])
    # The annotation is the reply, whatever the task's own fields are called.
    data = {f"data.{key}" if key in ("label", "response") else key: value for key, value in data.items()}
    is_choice = [result["type"] for result in annotation[-1]["result"]] == ["choices"]
    yield data | {"label" if is_choice else "response": answers if len(answers) > 1 else next(iter(answers.values()))}


def is_squad(record: Record) -> bool:
    match record:
        case {"paragraphs": [{"qas": list()}, *_]} | {"context": str(), "qas": list()}:
            return True
    return False


def read_squad(record: Record) -> Iterator[Record]:
    """Read one row for each question, with its first answer. A question that has none gets an empty one."""
    for paragraph in record.get("paragraphs", [record]):
        for question in paragraph["qas"]:
            first = next(iter(question.get("answers") or []), "")
            answer = first["text"] if isinstance(first, dict) else first
            yield {"question": question["question"], "context": paragraph["context"], "answer": answer}
