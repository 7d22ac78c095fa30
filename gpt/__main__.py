"""python -m gpt, and torchrun -m gpt."""

from gpt.cli import main

main()
