"""`mobility routes recover` as a Ray job, with the same flags. See configs/recover_routes.yaml."""

from mobility.cli.main import main

if __name__ == "__main__":
    main("routes", "recover")
