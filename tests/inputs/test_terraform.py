import json

import pytest
from pytest import approx

import evalkit
from evalkit.core.errors import InputError
from evalkit.inputs.terraform import read_terraform
from tests.commands import command
from tests.estimate.conftest import CHAT, CONFIGS

SECRET = "hunter2-very-secret"


def written(folder, **files):
    for name, text in files.items():
        (file := folder / name.replace("__", "/").replace("_", ".")).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return folder


def machines(folder, **files):
    stack = read_terraform(written(folder, **files))
    return {each.address: each for each in stack.machines}


def block(kind, name, *lines):
    return "\n".join([f'resource "{kind}" "{name}" {{', *lines, "}\n"])


AWS = """
provider "aws" { region = "us-east-1" }
variable "size" { default = "t3.micro" }
variable "replicas" { default = 1 }
variable "unset" {}
data "aws_ssm_parameter" "type" { name = "x" }
module "llm" {
  source = "./llm"
  nodes  = var.replicas * 2
}
module "eks" { source = "terraform-aws-modules/eks/aws" }
resource "aws_instance" "web" {
  count         = var.replicas
  instance_type = var.size
  user_data     = "hunter2-very-secret"
}
resource "aws_instance" "none" {
  count         = 0
  instance_type = "g6.xlarge"
}
resource "aws_instance" "each" {
  for_each      = { a = "c7i.large", b = "g6.xlarge" }
  instance_type = each.value
}
resource "aws_instance" "from_data" { instance_type = data.aws_ssm_parameter.type.value }
resource "aws_instance" "from_unset" { instance_type = var.unset }
resource "aws_instance" "uncounted" {
  count         = var.unset
  instance_type = "g6.xlarge"
}
resource "aws_instance" "no_keys" {
  for_each      = toset(var.unset)
  instance_type = "g6.xlarge"
}
resource "aws_eks_node_group" "unsized" {
  instance_types = ["g6.xlarge"]
  capacity_type  = "SPOT"
  scaling_config {
    desired_size = var.unset
    min_size     = 1
    max_size     = 9
  }
}
resource "aws_sagemaker_endpoint_configuration" "chat" {
  production_variants {
    instance_type          = "ml.g5.2xlarge"
    initial_instance_count = 2
  }
}
"""
LLM = """
variable "nodes" {}
resource "aws_launch_template" "other" { instance_type = "t3.micro" }
resource "aws_launch_template" "gpu" { instance_type = "g6e.xlarge" }
resource "aws_autoscaling_group" "gpu" {
  desired_capacity = var.nodes
  min_size         = 1
  max_size         = 10
  launch_template { id = aws_launch_template.gpu.id }
}
"""
FILES = {"main_tf": AWS, "llm__main_tf": LLM, "terraform_tfvars": 'size = "c7i.large"\nreplicas = 3\n'}


def test_a_folder_is_read_with_its_variables_and_local_modules_and_the_unknown_stays_so(tmp_path):
    found = machines(tmp_path, **FILES)
    assert {address: (each.instance_type, each.count) for address, each in found.items()} == {
        "aws_instance.web": ("c7i.large", 3),
        'aws_instance.each["a"]': ("c7i.large", 1),
        'aws_instance.each["b"]': ("g6.xlarge", 1),
        "aws_instance.from_data": (None, 1),
        "aws_instance.from_unset": (None, 1),
        "aws_instance.uncounted": ("g6.xlarge", None),
        "aws_instance.no_keys": (None, None),
        "aws_eks_node_group.unsized": ("g6.xlarge", None),
        "aws_sagemaker_endpoint_configuration.chat": ("ml.g5.2xlarge", 2),
        "module.llm.aws_autoscaling_group.gpu": ("g6e.xlarge", 6),
    }
    assert found["aws_eks_node_group.unsized"].spot and found["aws_instance.web"].region == "us-east-1"
    assert "module.eks is a remote module" in " ".join(read_terraform(tmp_path).notes)


def test_google_has_attached_gpus_and_nodes_in_each_zone(tmp_path):
    def gpus(count):
        return f'guest_accelerator {{\ntype = "nvidia-tesla-t4"\ncount = {count}\n}}'

    kind = 'machine_type = "n1-standard-8"'
    blocks = [
        block("google_compute_instance", "a", kind, 'zone = "us-central1-a"', gpus(2)),
        block("google_container_cluster", "c", 'location = "us-central1"', "remove_default_node_pool = true"),
        block(
            "google_container_node_pool", "p", "cluster = google_container_cluster.c.id", "node_count = 2",
            "node_config {", kind, gpus(1), "}",
        ),
    ]  # fmt: skip
    found = machines(tmp_path, main_tf="".join(blocks)).values()
    assert [(each.count, each.gpu, each.gpus, each.region) for each in found] == [
        (1, "T4", 2, "us-central1"),
        (6, "T4", 1, "us-central1"),
    ]


def test_azure_has_machines_scale_sets_and_pools(tmp_path):
    size = '"Standard_NC4as_T4_v3"'
    blocks = [
        block(
            "azurerm_kubernetes_cluster",
            "a",
            "default_node_pool {",
            f"vm_size = {size}",
            "node_count = 2",
            "}",
        ),
        block("azurerm_linux_virtual_machine", "b", f"size = {size}", 'location = "East US"'),
        block("azurerm_linux_virtual_machine_scale_set", "c", f"sku = {size}", "instances = 4"),
    ]
    found = machines(tmp_path, main_tf="".join(blocks)).values()
    assert [(each.instance_type, each.count) for each in found] == [(size.strip('"'), n) for n in (2, 1, 4)]


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        ({"main_tf": f'variable "a" {{}}\n\nresource "x" {{ key = "{SECRET}'}, "", r"main.tf, line 3"),
        ({"prod__main_tf": ""}, "", "These do: prod"),
        ({"plan_json": json.dumps({"password": SECRET})}, "plan.json", "not a Terraform plan"),
        ({"plan_json": f'{{"password": "{SECRET}'}, "plan.json", "not a Terraform plan"),
        ({"tfplan": "PK\x03\x04"}, "tfplan", "binary plan"),
        ({}, "gone", "gone"),
    ],
)
def test_a_bad_path_is_named_without_its_secrets(tmp_path, files, name, message):
    with pytest.raises(InputError, match=message) as raised:
        read_terraform(written(tmp_path, **files) / name)
    assert SECRET not in str(raised.value)


def test_prices_lists_what_it_cannot_price_as_unknown_with_how_to_add_it(tmp_path):
    written(tmp_path, **FILES, own_csv="id,price\nml.g5.2xlarge,1.5/hour\n")
    address = "aws_sagemaker_endpoint_configuration.chat"
    before, after = (
        {each["address"]: each for each in json.loads(command("prices", tmp_path, "--json", *more).stdout)}
        for more in ([], ["--price-list", tmp_path / "own.csv"])
    )
    assert before[address]["usd_per_hour"] is None and "price_lists" in before[address]["note"]
    assert (after[address]["usd_per_hour"], after[address]["usd_per_month"]) == approx((1.5, 2 * 1.5 * 730))
    assert "at least" in command("prices", tmp_path).stdout


def test_a_plan_becomes_offers_and_leaves_no_secret_in_the_run(tmp_path, no_pictures):
    def resource(kind, index="", **values):
        return {"address": f"{kind}.a{index}", "type": kind, "values": values | {"user_data": SECRET}}

    resources = [
        *(resource("aws_instance", f"[{n}]", instance_type="g6.xlarge") for n in range(2)),
        resource("aws_launch_template", instance_type="g6e.xlarge"),
        resource("aws_autoscaling_group", desired_capacity=3, launch_template=[{}]),
    ]
    linked = {
        "launch_template": [{"id": {"references": ["aws_launch_template.a.id", "aws_launch_template.a"]}}]
    }
    plan = {
        "variables": {"key": {"value": SECRET}},
        "planned_values": {"root_module": {"resources": resources}},
        "configuration": {
            "root_module": {"resources": [{"address": "aws_autoscaling_group.a", "expressions": linked}]}
        },
    }
    written(tmp_path, plan_json=json.dumps(plan), model__config_json=json.dumps(CONFIGS["8b"]))
    offers = [{"terraform": str(tmp_path / "plan.json")}]
    run = evalkit.estimate(
        {"model": str(tmp_path / "model"), "workload": CHAT, "offers": offers}, tmp_path / "run"
    )
    today = [each["usd_per_month"] for each in run.decision["deployed"]]
    assert (
        today == approx([3 * 1.861 * 730, 2 * 0.8048 * 730])
        and f"${sum(today):,.0f}" in run.report.read_text()
    )
    assert set(run.table("cost")["offer"]) == {"aws_instance.a", "aws_autoscaling_group.a"}
    assert not [
        file for file in run.path.rglob("*") if file.is_file() and SECRET.encode() in file.read_bytes()
    ]
    (tmp_path / "plan.json").unlink()
    assert len(evalkit.decide(run.path, {"workload.scale": 2}).decision["deployed"]) == 2


def test_weights_overrides_stopped_machines_and_repeated_modules_count_as_terraform_would(tmp_path):
    weighted = 'launch_template {\noverride {\ninstance_type = "g5.xlarge"\nweighted_capacity = "4"\n}\n}'
    blocks = [
        block(
            "aws_autoscaling_group", "a", "desired_capacity = 15", "mixed_instances_policy {", weighted, "}"
        ),
        block("aws_instance", "b", "count = 2", 'instance_type = "t3.micro"'),
        block(
            "aws_instance", "c", 'count = terraform.workspace == "prod" ? 6 : 1', 'instance_type = "t3.micro"'
        ),
        block("google_compute_instance", "d", 'machine_type = "e2-medium"', 'desired_status = "TERMINATED"'),
        'module "llm" {\nsource = "./llm"\nfor_each = { x = 2, y = 3 }\nnodes = each.value\n}\n',
    ]
    override = block("aws_instance", "b", 'instance_type = "g6.xlarge"') + block(
        "aws_instance", "c", "count = 3"
    )
    found = machines(tmp_path, main_tf="".join(blocks), override_tf=override, llm__main_tf=LLM).values()
    assert [(each.instance_type, each.count) for each in found] == [
        ("g5.xlarge", 4), ("g6.xlarge", 2), ("t3.micro", 3), ("e2-medium", 0), ("g6e.xlarge", 2), ("g6e.xlarge", 3),
    ]  # fmt: skip
    assert "workspace 'default'" in read_terraform(tmp_path).notes[0]
