"""`mobility routes ...`"""

import typer

from mobility.cli.aggregate_routes import run_aggregation
from mobility.cli.evaluate_routes import run_evaluation
from mobility.cli.matrix import run_matrix
from mobility.cli.migrate_routes import run_migration
from mobility.cli.neuromlr import reproduce_neuromlr
from mobility.cli.predict_routes import run_prediction
from mobility.cli.recover import run_recovery
from mobility.cli.score_routes import run_scoring
from mobility.cli.train_routes import run_training
from mobility.cli.update_routes import run_update

app = typer.Typer(description="Train route models, and predict, recover and evaluate routes.", no_args_is_help=True)

app.command(name="train")(run_training)
app.command(name="predict")(run_prediction)
app.command(name="matrix")(run_matrix)
app.command(name="evaluate")(run_evaluation)
app.command(name="recover")(run_recovery)
app.command(name="update")(run_update)
app.command(name="score")(run_scoring)
app.command(name="aggregate")(run_aggregation)
app.command(name="migrate")(run_migration)
app.command(name="neuromlr")(reproduce_neuromlr)
