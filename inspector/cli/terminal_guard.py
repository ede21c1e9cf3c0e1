"""Puts the terminal back if the dashboard is killed outright, which it cannot do itself.

Run as a script, with the standard library alone. It waits on a pipe that the system closes however its parent ends.
"""

import os
import sys
import termios

# Leave the key protocol, mouse reports, focus reports, resize reports and the other screen; wrap, and show the cursor.
_RESET = (
    b"\x1b[<u\x1b[?1000l\x1b[?1003l\x1b[?1015l\x1b[?1006l\x1b[?1016l\x1b[?1004l\x1b[?2048l\x1b[?1049l\x1b[?7h\x1b[?25h"
)
_LOCAL_FLAGS = 3


def main(flags: list[int]) -> None:
    if os.read(0, 1):
        return
    os.write(1, _RESET)
    now = termios.tcgetattr(1)
    # Many shells have set their own modes by now, and none of those turns signals off.
    if not now[_LOCAL_FLAGS] & termios.ISIG:
        termios.tcsetattr(1, termios.TCSANOW, [*flags, *now[len(flags) :]])


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])))
