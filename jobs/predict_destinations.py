"""`mobility destinations predict` as a Ray job, with the same flags. See configs/predict_destinations.yaml."""

from mobility.cli.main import main

if __name__ == "__main__":
    main("destinations", "predict")
