"""`mobility destinations update` as a Ray job, with the same flags. See configs/update_destinations.yaml."""

from mobility.cli.main import main

if __name__ == "__main__":
    main("destinations", "update")
