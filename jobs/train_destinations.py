"""`mobility destinations train` as a Ray job, with the same flags. See configs/train_destinations.yaml."""

from mobility.cli.main import main

if __name__ == "__main__":
    main("destinations", "train")
