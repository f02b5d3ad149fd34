"""A window that shows an env's frames as they come."""

from typing import Any, Self

import numpy as np

from jaxrl._helpers.extras import need


class Window:
    """Shows images at a steady rate, and prints text. It opens at the first image."""

    def __init__(self, fps: float) -> None:
        self._fps = fps
        self._pygame: Any = None
        self._dismissed = False

    def show(self, frame: Any) -> None:
        """Shows one frame. None, and any image after the user has closed the window, is skipped."""
        if isinstance(frame, str):
            print(frame)
        elif frame is not None and not self._dismissed:
            self._draw(np.asarray(frame, np.uint8).swapaxes(0, 1))

    def _draw(self, columns: Any) -> None:
        if self._pygame is None:
            self._pygame = need("pygame", "live pictures", "video")
            self._pygame.display.init()
            self._pygame.display.set_caption("jaxrl")
            self._screen = self._pygame.display.set_mode(columns.shape[:2])
            self._clock = self._pygame.time.Clock()
        pygame = self._pygame
        self._screen.blit(pygame.surfarray.make_surface(columns), (0, 0))
        pygame.display.flip()
        self._clock.tick(self._fps)
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            self._dismissed = True
            self.__exit__()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        if self._pygame is not None:
            self._pygame.display.quit()
