"""`mobility routes matrix` as a Ray job, with the same flags. See configs/compute_matrix.yaml."""

from mobility.cli.main import main

if __name__ == "__main__":
    main("routes", "matrix")
