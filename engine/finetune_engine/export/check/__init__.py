"""Loads an export as its users will, and compares its prompt tokens and its replies with the run's own.

The export answers held-out rows for the first part of the time, and the run's model then answers the same ones.
"""

import contextlib
import time
from dataclasses import replace

from finetune_engine.contract.errors import CancelledError, FinetuneError, summarise
from finetune_engine.contract.export import ExportCheck
from finetune_engine.contract.run_folder import RunFolder
from finetune_engine.export.check.rows import CheckRows
from finetune_engine.export.check.runner import CannotCheckError, Deadline, OutOfTimeError, Runner
from finetune_engine.export.check.verdict import Answers, judge, unchecked
from finetune_engine.infer.answers import Answerer
from finetune_engine.infer.run_models import RunModels
from finetune_engine.model.score import score
from finetune_engine.util.progress import Progress

_EXPORT_SHARE_OF_TIME = 0.6
_MAX_ROWS = 500
_FIRST_BATCH_ROWS = 4


def check_export(folder: RunFolder, runner: Runner, seconds: float, progress: Progress) -> ExportCheck:
    """Return the comparison, or the reason why there is none. Only a cancellation raises."""
    if not seconds:
        return unchecked("skipped", "No time was given for it.")
    deadline = Deadline(seconds, progress, time.monotonic())
    too_slow = f"It could not answer a row within {seconds:g} seconds here. --check-seconds allows more."
    try:
        models = RunModels(folder, None, deadline, saves_ram=True)
        rows = CheckRows.of(models, _MAX_ROWS, deadline)
        try:
            prompts, of_export = _ask_export(runner, rows, replace(deadline, seconds=seconds * _EXPORT_SHARE_OF_TIME))
        except (FinetuneError, CannotCheckError):
            raise
        except Exception as error:  # The export is loaded by other people's code, which may raise anything.
            return unchecked("failed", f"{runner.name} could not run it: {summarise(error)}")
        of_run = _ask_run(models, rows, of_export, deadline) if of_export.answers else Answers()
        return judge(runner, rows, prompts, of_export, of_run) if of_run.answers else unchecked("skipped", too_slow)
    except CancelledError:
        raise
    except CannotCheckError as error:
        return unchecked("skipped", str(error))
    except FinetuneError as error:
        return unchecked("skipped", error.cause)
    except OutOfTimeError:
        return unchecked("skipped", too_slow)
    except Exception as error:  # Whatever goes wrong here must not cost the export.
        return unchecked("skipped", f"The check itself failed: {summarise(error)}")


def _ask_export(runner: Runner, rows: CheckRows, deadline: Deadline) -> tuple[list[list[int]], Answers]:
    """Return the export's prompt tokens and its answers, for as many rows as the time allows."""
    prompts = []
    result = Answers()
    with contextlib.suppress(OutOfTimeError), deadline.between_layers(), runner.loaded(rows.longest, deadline):
        for index, question in enumerate(rows.questions):
            deadline()
            reply = runner.reply(question, rows.reply_room(index), deadline)
            if not rows.examples.scorer and (loss := runner.loss(rows.examples.cases[index].tokenized())) is not None:
                result.losses.append(loss)
            prompts.append(reply.prompt_ids)
            result.answers.append(rows.as_answer(reply.reply_ids, reply.has_stopped))
    return prompts, result


def _ask_run(models: RunModels, rows: CheckRows, of_export: Answers, deadline: Deadline) -> Answers:
    """Return the run's answers to the same rows. The batches grow, so that running out of time leaves some."""
    result = Answers()
    with contextlib.suppress(OutOfTimeError), deadline.between_layers(), models.using(base=False) as model:
        answerer = Answerer(models, model, rows.examples.facts)
        while (done := len(result.answers)) < len(of_export.answers):
            batch = slice(done, min(len(of_export.answers), 2 * done + _FIRST_BATCH_ROWS))
            answers = answerer.as_text(rows.prompt_ids[batch], rows.max_new_tokens, deadline)
            if of_export.losses:
                tokenized = [case.tokenized() for case in rows.examples.cases[batch]]
                result.losses += [one.loss for one in score(model, models.spec, tokenized, deadline)]
            result.answers += [rows.as_answer(answer.reply_ids, answer.has_stopped) for answer in answers]
    models.unload()
    return result
