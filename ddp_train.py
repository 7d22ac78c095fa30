"""Train a model: torchrun --nproc_per_node=8 ddp_train.py CONFIG datasets"""

from gpt.cli import main
from gpt.cli.train import train

if __name__ == "__main__":
    main(train)
