"""`mobility routes train` as a Ray job, with the same flags. See configs/train_routes.yaml."""

from mobility.cli.main import main

if __name__ == "__main__":
    main("routes", "train")
