"""Validates the deployment files with the schemas and parsers that consume them. Nothing is started or contacted."""

import copy
import logging
import re
import runpy
import shlex
import signal
import sys

import botocore.session
import kubernetes_validate
import pytest
import yaml
from botocore.validate import validate_parameters

from mobility.runtime.session import NO_TELEMETRY_ENVIRONMENT
from mobility.serving.settings import ServingSettings
from tests.deploy.installs import ROOT

KUBERNETES_VERSION = "1.33"


def read_yaml(name):
    return yaml.safe_load((ROOT / name).read_text())


@pytest.fixture
def aws_config():
    """cluster.yaml with Ray's defaults filled in."""
    from ray.autoscaler._private.util import prepare_config

    return prepare_config(read_yaml("cluster.yaml"))


def test_the_aws_cluster_matches_rays_schema_and_its_file_mounts_exist(aws_config):
    from ray.autoscaler._private.util import validate_config

    validate_config(aws_config)
    assert all((ROOT / path).exists() for path in aws_config["file_mounts"].values())
    assert "dev0" not in str(aws_config), "Ray's default setup installs a nightly build"


def test_each_node_type_is_a_valid_ec2_request_with_an_existing_instance_profile(aws_config):
    request_shape = botocore.session.Session().get_service_model("ec2").shape_for("RunInstancesRequest")
    resources = read_yaml("deploy/cluster-roles.yaml")["Resources"].values()
    profiles = {resource["Properties"].get("InstanceProfileName") for resource in resources} - {None}
    for node_type in aws_config["available_node_types"].values():
        node_config = node_type["node_config"]
        validate_parameters({**node_config, "MinCount": 1, "MaxCount": 1}, request_shape)
        assert node_config["InstanceType"] in request_shape.members["InstanceType"].enum
        assert node_config["IamInstanceProfile"]["Name"] in profiles


@pytest.mark.parametrize("role", ["head", "worker"])
def test_aws_nodes_start_with_a_token_and_without_telemetry_or_open_ports(aws_config, role):
    from ray.scripts.scripts import start

    variables, _, arguments = aws_config[f"{role}_start_ray_commands"][-1].rpartition(";")[2].partition("ray start")
    assert dict(variable.split("=") for variable in variables.split()) == NO_TELEMETRY_ENVIRONMENT
    options = start.make_context("start", shlex.split(arguments)).params
    assert options["head"] == (role == "head")
    assert role == "worker" or options["dashboard_host"] == "127.0.0.1"
    assert aws_config["auth_mode"] == "token"
    assert "security_group" not in aws_config["provider"]


@pytest.mark.parametrize(
    ("name", "key"), [("deploy/rayjob.yaml", "rayClusterSpec"), ("serve/kuberay.yaml", "rayClusterConfig")]
)
def test_kuberay_clusters_are_valid_for_kubernetes_and_rays_autoscaler(name, key):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    cluster = read_yaml(name)["spec"][key]
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    assert cluster["authOptions"] == {"mode": "token"}
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        template = {"apiVersion": "v1", "kind": "PodTemplate", "template": group["template"]}
        assert group["template"]["spec"]["serviceAccountName"] == "mobility"
        kubernetes_validate.validate(template, KUBERNETES_VERSION, strict=True)
    resource = {"metadata": {"name": "mobility", "namespace": "default"}, "spec": copy.deepcopy(cluster)}
    assert _derive_autoscaling_config_from_ray_cr(resource)["max_workers"] > 0


def run_job(module, arguments, monkeypatch):
    """Runs a module as `python -m` does, and returns its exit code. `main` configures the process, which is undone."""
    monkeypatch.setattr(sys, "argv", [module, *map(str, arguments)])
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(logging.getLogger("mobility"), name, getattr(logging.getLogger("mobility"), name))
    with pytest.raises(SystemExit) as exit_info:
        runpy.run_module(module, run_name="__main__")
    return exit_info.value.code


def test_the_ray_job_entrypoint_fails_only_on_the_missing_input(tmp_path, monkeypatch, capsys):
    entrypoint = read_yaml("deploy/rayjob.yaml")["spec"]["entrypoint"]
    module, *arguments = shlex.split(entrypoint.replace("s3://your-bucket", str(tmp_path)))
    assert run_job(module, arguments, monkeypatch) == 2
    assert re.match(f"Error: {tmp_path}/.*no such file", capsys.readouterr().err)


@pytest.mark.parametrize("job", sorted(path.stem for path in (ROOT / "jobs").glob("[a-z]*.py")))
def test_each_job_accepts_its_example_config_and_fails_only_on_the_missing_input(job, tmp_path, monkeypatch, capsys):
    config = (ROOT / f"jobs/configs/{job}.yaml").read_text()
    (tmp_path / "job.yaml").write_text(config.replace("s3://my-bucket", str(tmp_path)))
    assert run_job(f"jobs.{job}", ["--config", tmp_path / "job.yaml"], monkeypatch) == 2
    assert re.match(f"Error: {tmp_path}/.*(no such file|is not a model)", error := capsys.readouterr().err), error


def test_the_ray_service_matches_serves_schema_and_has_the_applications_of_the_local_config():
    from ray.serve.schema import ServeDeploySchema

    service = ServeDeploySchema.model_validate(yaml.safe_load(read_yaml("serve/kuberay.yaml")["spec"]["serveConfigV2"]))
    local = ServeDeploySchema.model_validate(read_yaml("serve/config.yaml"))
    for service_application, local_application in zip(service.applications, local.applications, strict=True):
        assert service_application.model_dump(exclude={"args"}) == local_application.model_dump(exclude={"args"})
        ServingSettings().replace_values(service_application.args, "args")


def test_the_image_disables_telemetry():
    assert dict(re.findall(r"(RAY_\w+)=(\w+)", (ROOT / "deploy/Dockerfile").read_text())) == NO_TELEMETRY_ENVIRONMENT
