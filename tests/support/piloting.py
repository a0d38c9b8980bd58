"""These helpers drive the wizard by keyboard, and read its screen."""

import asyncio
import time

from finetune_tui.dialogs.basic import ErrorDialog


async def settle(pilot):
    """Wait until no message is under way.

    Textual's own wait goes by CPU time, and so takes a starved process for an idle one.
    """
    quiet_rounds = 0
    for _ in range(100):
        await pilot.pause(0)
        nodes = [pilot.app, *pilot.app.screen.walk_children(with_self=True)]
        quiet_rounds = 0 if any(node.message_queue_size for node in nodes) else quiet_rounds + 1
        if quiet_rounds == 3:
            return


def one_key_at_a_time(press):
    """Wrap `Pilot.press`, so that each key is handled before the next is sent."""

    async def settling(pilot, *keys):
        for key in keys:
            await press(pilot, key)
            await settle(pilot)

    return settling


async def until(pilot, condition, seconds=120, expected=None):
    """Wait until `condition` holds. An error dialog fails the test, unless it is the `expected` screen."""
    deadline = time.monotonic() + seconds
    while not condition():
        assert expected is ErrorDialog or not isinstance(pilot.app.screen, ErrorDialog), pilot.app.screen.error
        assert time.monotonic() < deadline, screen_text(pilot)
        await asyncio.sleep(0.05)
    await settle(pilot)


async def reach(pilot, screen):
    """Wait for a screen, and for whatever it has asked of the worker."""
    app = pilot.app
    await until(pilot, lambda: isinstance(app.screen, screen) and app.screen.is_mounted, expected=screen)
    # The answer may open another screen, which makes its own request only as it is mounted.
    await until(pilot, lambda: app.screen.is_mounted and not getattr(app.screen, "is_waiting", False))
    return app.screen


async def enter(pilot, text):
    """Replace what the focused field holds, and press Enter."""
    pilot.app.focused.value = str(text)
    await settle(pilot)
    await pilot.press("enter")


def screen_text(pilot):
    return "\n".join(strip.text for strip in pilot.app.screen._compositor.render_strips())


async def see(pilot, *words):
    """Wait until all of these are on the screen. Drawing follows a change a frame or more later."""
    await until(pilot, lambda: all(word in screen_text(pilot) for word in words))


async def ask(pilot, prompt):
    """Send a chat message, and return the replies by speaker."""
    chat = pilot.app.screen
    count = len(chat.conversation.turns)
    chat.field.text = prompt
    await pilot.press("enter")
    await until(pilot, lambda: len(chat.conversation.turns) > count)
    return chat.conversation.turns[-1].replies


async def pick_setting(pilot, key, direction):
    """In the settings dialog, move up or down to a key."""
    while pilot.app.screen.field.border_title != key:
        await pilot.press(direction)
