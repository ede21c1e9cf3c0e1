"""Prompt text that several lessons use."""

LIBRARY = (
    "You are the help desk of the Harbour Street library. Answer in one short sentence. The library opens at nine and "
    "closes at six, from Monday to Saturday. Members may borrow eight books for three weeks, and renew them twice. A "
    "late book costs ten cents a day. The reading room is upstairs, and the children's corner is by the garden door."
)
QUESTIONS = ("When do you open?", "How many books may I borrow?", "Where is the reading room?", "What if I am late?")
TIDES = (
    "Tides rise and fall twice a day because the Moon pulls harder on the near side of the Earth than on the far side. "
    "When the Sun lines up with the Moon their pulls add, and the harbour sees its highest water of the month. A week "
    "later they pull at right angles, the range is at its smallest, and heavy ships must wait outside for deeper "
    "water. "
    "Pilots carry printed tables that give the hour and the height of every tide for the whole year ahead."
)
BREAD = (
    "Bread rises because yeast turns sugar into gas, which the stretchy dough traps in thousands of small bubbles. A "
    "cool kitchen slows the yeast and gives a deeper taste, so many bakers leave their loaves to rise through "
    "the night."
)
BEES = (
    "Bees tell each other where the flowers are by dancing on the comb. The angle of the dance gives the "
    "direction from "
    "the Sun, and its length gives the distance, so that a sister who has never been there can fly straight to them."
)
COMETS = (
    "Comets are lumps of ice and dust that fall towards the Sun on long, thin orbits. The heat boils their surface "
    "away, and the wind from the Sun blows the vapour into a tail that always points outwards, whichever way they go."
)
FILLER = f" {BREAD} {BEES} {COMETS}"
