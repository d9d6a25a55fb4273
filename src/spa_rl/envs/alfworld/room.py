"""A game in play. Its observations, admissible commands and wins are the original's, to the letter."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

from spa_rl.envs.alfworld.game import Game

WELCOME = "-= Welcome to TextWorld, ALFRED! =-\n\n"
MIDDLE = "You are in the middle of a room. Looking quickly around you, you see"
REFUSAL = "Nothing happens."

Commands = Iterator[tuple[str, Callable[[], str]]]


class Room:
    def __init__(self, game: Game) -> None:
        self.game = game
        self.here = game.start
        self.held: str | None = None
        self.opened = set(game.having("opened"))
        self.contents = {receptacle: set(game.linked("inreceptacle", receptacle)) for receptacle in game.location}
        self.marks = {
            "clean": set(game.having("isclean")),
            "heat": set(game.having("ishot")),
            "cool": set(game.having("iscool")),
            "slice": set(game.having("issliced")),
            "use": set(game.having("istoggled")),
        }
        self._receptacles_at: dict[str, list[str]] = {}
        for receptacle, place in game.location.items():
            self._receptacles_at.setdefault(place, []).append(receptacle)
        # The original keeps this apart from the receptacles, and the two can disagree.
        self._objects_at = {place: set(game.linked("objectatlocation", place)) for place in self._receptacles_at}
        # It knows that an object is not in a receptacle only once the player has taken it out.
        self._taken_from: dict[str, set[str]] = {receptacle: set() for receptacle in game.location}
        self._commands: dict[str, Callable[[], str]] | None = None

    @property
    def opening(self) -> str:
        return f"{WELCOME}{MIDDLE} {self._list(self.game.location)}.\n\nYour task is to: {self.game.task}"

    @property
    def admissible(self) -> list[str]:
        return sorted(self._offered())

    @property
    def state(self) -> str:
        """Describe everything that has changed since the start, without the order of the changes."""
        start = self.game.linked
        moved = [(name, sorted(now - start("inreceptacle", name))) for name, now in self.contents.items()]
        marks = [sorted(things) for things in (self.opened, *self.marks.values())]
        return repr((self.here, self.held, [entry for entry in moved if entry[1]], marks))

    @property
    def won(self) -> bool:
        goal = self.game.goal
        type_of = self.game.type_of
        if goal.kind == "examine":
            near = (thing for receptacle in self._nearby for thing in self.contents[receptacle])
            is_lit = any(thing in self.marks["use"] and type_of.get(thing) == goal.target_type for thing in near)
            return is_lit and type_of.get(self.held or "") == goal.object_type
        for receptacle, things in self.contents.items():
            if type_of[receptacle] == goal.target_type:
                wanted = {thing for thing in things if type_of.get(thing) == goal.object_type}
                if goal.kind in self.marks:
                    wanted &= self.marks[goal.kind] & self.game.having(f"{goal.kind}able")
                if len(wanted) >= (2 if goal.kind == "place_two" else 1):
                    return True
        return False

    def step(self, command: str) -> str:
        act = self._offered().get(command.strip())
        if act is None:
            return REFUSAL
        self._commands = None
        return act()

    @property
    def _nearby(self) -> list[str]:
        return self._receptacles_at.get(self.here, [])

    def _offered(self) -> dict[str, Callable[[], str]]:
        if self._commands is None:
            self._commands = dict(self._every_command())
        return self._commands

    def _every_command(self) -> Commands:
        game = self.game
        yield "look", self._look
        yield "inventory", self._inventory
        if game.rules.help:
            yield "help", partial(str, game.rules.help)
        for receptacle, place in game.location.items():
            if place != self.here:
                yield f"go to {receptacle}", partial(self._go_to, receptacle)
        for receptacle in self._nearby:
            yield from self._commands_at(receptacle)
        if self.held:
            # The domain also allows it for objects in view, but the original never offers that.
            yield f"examine {self.held}", partial(self._examine, self.held)
            if game.type_of[self.held] in ("knifetype", "butterknifetype"):
                for thing in self._objects_at.get(self.here, set()) & game.having("sliceable"):
                    yield f"slice {thing} with {self.held}", partial(self._slice, thing)

    def _commands_at(self, receptacle: str) -> Commands:
        game = self.game
        held = self.held
        is_closed = self._is_closed(receptacle)
        yield f"examine {receptacle}", partial(self._describe, receptacle)
        if receptacle in game.having("openable"):
            yield f"{'open' if is_closed else 'close'} {receptacle}", partial(self._open_or_close, receptacle)
        for thing in self.contents[receptacle]:
            if thing in game.having("toggleable"):
                yield f"use {thing}", partial(self._use, thing)
            if not (is_closed or held) and thing in game.having("pickupable"):
                yield f"take {thing} from {receptacle}", partial(self._take, thing, receptacle)
        if not held:
            return
        kind = game.type_of[receptacle]
        if not is_closed and kind in game.linked("cancontain", game.type_of[held]):
            yield self._putting(held, receptacle, "{} {} {} {}"), partial(self._put, held, receptacle)
        verb = "clean" if kind in game.rules.sinks else {"microwavetype": "heat", "fridgetype": "cool"}.get(kind)
        if verb and held in game.having(f"{verb}able"):
            yield f"{verb} {held} with {receptacle}", partial(self._treat, verb, held, receptacle)

    def _is_closed(self, receptacle: str) -> bool:
        return receptacle in self.game.having("openable") and receptacle not in self.opened

    def _putting(self, thing: str, receptacle: str, form: str) -> str:
        verb = self.game.rules.dialect
        return form.format(verb, thing, "in/on" if verb == "put" else "to", receptacle)

    def _go_to(self, receptacle: str) -> str:
        self.here = self.game.location[receptacle]
        name = receptacle if self.game.rules.arrives_at_receptacle else self.here
        return f"You arrive at {name}. {self._describe(receptacle)}"

    def _open_or_close(self, receptacle: str) -> str:
        self.opened ^= {receptacle}
        if receptacle in self.opened:
            return f"You open the {receptacle}. {self._describe(receptacle)}"
        return f"You close the {receptacle}."

    def _take(self, thing: str, receptacle: str) -> str:
        self.held = thing
        self.contents[receptacle].remove(thing)
        self._taken_from[receptacle].add(thing)
        self._objects_at[self.here].discard(thing)
        return f"You pick up the {thing} from the {receptacle}."

    def _put(self, thing: str, receptacle: str) -> str:
        self.held = None
        self.contents[receptacle].add(thing)
        self._taken_from[receptacle].discard(thing)
        self._objects_at[self.here].add(thing)
        return self._putting(thing, receptacle, "You {} the {} {} the {}.")

    def _treat(self, verb: str, thing: str, receptacle: str) -> str:
        self.marks[verb].add(thing)
        if verb != "clean":
            self.marks["cool" if verb == "heat" else "heat"].discard(thing)
        return f"You {verb} the {thing} using the {receptacle}."

    def _slice(self, thing: str) -> str:
        self.marks["slice"].add(thing)
        return f"You sliced the {thing} with the {self.held}."

    def _use(self, thing: str) -> str:
        """A lamp that has been used counts as on from then on."""
        self.marks["use"].add(thing)
        return f"You turn on the {thing}."

    def _inventory(self) -> str:
        return f"You are carrying: a {self.held}." if self.held else "You are not carrying anything."

    def _look(self) -> str:
        if not self._nearby:
            return f"{MIDDLE} nothing."
        moved = [thing for name in self._nearby for thing in self._taken_from[name] & self._objects_at[self.here]]
        return f"You are facing the {self._list(self._nearby, article='')}. Next to it, you see {self._list(moved)}."

    def _describe(self, receptacle: str) -> str:
        if self._is_closed(receptacle):
            return f"The {receptacle} is closed."
        where = f"The {receptacle} is open. In it" if receptacle in self.opened else f"On the {receptacle}"
        return f"{where}, you see {self._list(self.contents[receptacle])}."

    def _examine(self, thing: str) -> str:
        if thing in self.game.having("isreceptacleobject"):
            inside = self._list(self.game.linked("inreceptacleobject", thing))
            return f"This is a normal {thing}. In it, you see {inside}."
        is_clean, is_hot, is_cool, is_sliced = (thing in self.marks[how] for how in ("clean", "heat", "cool", "slice"))
        words = ["hot" if is_hot else "cool" if is_clean or is_sliced else "cold"] * (is_hot or is_cool)
        words += ["clean"] * is_clean
        if words:
            return f"This is a {' and '.join(words)}{' sliced' * is_sliced} {thing}."
        return f"This is a sliced {thing}." if is_sliced else f"There's nothing special about {thing}."

    def _list(self, things: Iterable[str], article: str = "a ") -> str:
        items = [article + thing for thing in sorted(things, key=self.game.rank.__getitem__)]
        if len(items) > 1:
            items[-1] = f"and {items[-1]}"
        return ", ".join(items) or "nothing"
