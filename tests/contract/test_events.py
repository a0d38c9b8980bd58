import pytest

from finetune_engine.contract import events
from finetune_engine.contract.errors import InputError
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.runs.state import RunState
from finetune_engine.util.disk import atomic_dir


def step(index, loss):
    return events.Step(step=index, loss=loss, learning_rate=1, grad_norm=1, tokens=100, seconds=2)


def start(steps_done):
    return events.Start(step=steps_done, total_steps=10, train_examples=1, eval_examples=0, trainable_parameters=1)


def test_readers_skip_unknown_types_and_wait_for_a_torn_line(tmp_path):
    path = tmp_path / "events.jsonl"
    line = step(1, 2.0).model_dump_json()
    path.write_text('{"type": "from the future", "time": 1}\n' + line[:20])
    reader = events.EventReader(path)
    assert reader.read() == []
    with path.open("a") as file:
        file.write(line[20:] + "\n" + line[:20])
    events.append_event(path, step(2, 1.0))
    assert [event.step for event in reader.read()] == [1, 2]


def test_after_a_resume_the_later_step_and_the_last_end_win(tmp_path):
    folder = RunFolder(tmp_path)
    for event in (start(0), step(1, 3.0), step(2, 9.0), step(3, 9.0), events.End(status="failed")):
        folder.emit(event)
    for event in (start(1), step(2, 2.0), events.End(status="stopped")):
        folder.emit(event)
    state = RunState.read(folder)
    assert {index: event.loss for index, event in state.steps.items()} == {1: 3.0, 2: 2.0}
    assert state.status == "stopped"


def test_samples_stay_until_those_of_the_next_evaluation_arrive(tmp_path):
    state = RunState(RunFolder(tmp_path))

    def replies_after(index, *replies):
        state.folder.emit(events.Eval(step=index, loss=1))
        for reply in replies:
            state.folder.emit(events.Sample(step=index, prompt="", reference="", reply=reply, stopped=True))
        state.refresh()
        return [sample.reply for sample in state.samples]

    assert replies_after(1, "a", "b") == replies_after(2) == ["a", "b"]
    assert replies_after(3, "c", "d") == ["c", "d"]


def test_a_run_is_live_only_while_its_lock_is_held(tmp_path):
    folder = RunFolder(tmp_path)
    assert RunState.read(folder).status == "ready"
    with folder.lock("engine"):
        for event in (events.Phase(name="Starting"), start(0), step(1, 1.0)):
            folder.emit(event)
        state = RunState.read(folder)
        assert (state.status, state.tokens_per_second, state.seconds_left) == ("running", 50, 18)
        with pytest.raises(InputError, match="already training"):
            folder.lock("engine")
    assert RunState.read(folder).status == "dead"


def test_a_folder_that_fails_to_be_written_leaves_the_old_one(tmp_path):
    def write(text, fail):
        with atomic_dir(tmp_path / "model") as staged:
            (staged / "weights").write_text(text)
            if fail:
                raise OSError("full")

    write("old", fail=False)
    with pytest.raises(OSError, match="full"):
        write("new", fail=True)
    assert [path.read_text() for path in tmp_path.glob("*/weights")] == ["old"]
