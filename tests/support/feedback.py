"""Small files of preferences and of prompts, and a reward for them."""

from support import tiny

PREFERENCES = [
    {"prompt": question, "chosen": f"It is {answer}.", "rejected": "no" + "!" * (index % 4)}
    for index, (question, answer) in enumerate(tiny.PAIRS)
]
LABELLED = [
    {"prompt": row["prompt"], "completion": row["chosen" if index % 3 else "rejected"], "label": bool(index % 3)}
    for index, row in enumerate(PREFERENCES)
]
PROMPTS = [{"prompt": question, "wanted": "abcdefghijklmnopqrstuvwxyz"} for question, _ in tiny.PAIRS]
REWARDS = """
def letters(completions, wanted, **_):
    return [sum(map(own.__contains__, reply)) % 2 for reply, own in zip(completions, wanted)]

def share_of_letters(completions, wanted, completion_ids, **_):
    return [sum(map(wanted[0].__contains__, reply)) / len(ids) for reply, ids in zip(completions, completion_ids)]
"""


def settings_for(case, folder):
    """Write the data of an objective, or of "kto-labels" or "grpo-beta", and return it with the run's settings."""
    objective = case.partition("-")[0]
    rows = PROMPTS if objective == "grpo" else LABELLED if case == "kto-labels" else PREFERENCES
    settings = {"data": tiny.write_jsonl(folder / f"{case}.jsonl", rows), "objective": objective}
    if objective == "grpo":
        (folder / "rewards.py").write_text(REWARDS)
        settings |= {"reward": f"{folder / 'rewards.py'}:letters", "group_size": 4, "max_reply_tokens": 10}
    return settings | ({"beta": 0.5} if case == "grpo-beta" else {})
