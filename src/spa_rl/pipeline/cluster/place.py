"""Finding this node's number and the address of node 0 in the variables of Slurm or torchrun."""

import ipaddress
import os
import re
import socket
import subprocess
from dataclasses import dataclass

import psutil

from spa_rl.runtime import world
from spa_rl.runtime.errors import UserError

# Below the range from which Linux picks ports for outgoing connections.
_FIRST_PORT = 20_000
_N_PORTS = 10_000


@dataclass(frozen=True)
class Place:
    node: int
    host: str
    port: int
    # torchrun has opened a store at that address already. Otherwise node 0 opens it.
    has_store: bool = False
    attempt: str = "0"


def has_place() -> bool:
    """Whether a launcher has started this process as one of several nodes."""
    return any(name in os.environ for name in ("GROUP_RANK", "NODE_RANK", "SLURM_STEP_NUM_NODES"))


def find_place(n_nodes: int) -> Place:
    variables = os.environ
    if "GROUP_RANK" in variables:
        _require_one_on_each_node(n_nodes, world.SIZE // world.LOCAL_SIZE, world.SIZE, "--nproc_per_node=1")
        has_store = variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        attempt = variables.get("TORCHELASTIC_RESTART_COUNT", "0")
        return Place(world.RANK, variables["MASTER_ADDR"], int(variables["MASTER_PORT"]), has_store, attempt)
    if "NODE_RANK" in variables:
        node = variables["NODE_RANK"]
        if node not in map(str, range(n_nodes)):
            raise UserError(f"NODE_RANK is {node}. With hardware.nodes={n_nodes} it must be from 0 to {n_nodes - 1}.")
        if not (variables.get("MASTER_ADDR") and variables.get("MASTER_PORT", "").isdigit()):
            raise UserError("NODE_RANK needs MASTER_ADDR and MASTER_PORT too: the address of node 0, and a free port.")
        return Place(int(node), variables["MASTER_ADDR"], int(variables["MASTER_PORT"]))
    if "SLURM_STEP_NUM_NODES" in variables:
        sizes = int(variables["SLURM_STEP_NUM_NODES"]), int(variables["SLURM_STEP_NUM_TASKS"])
        _require_one_on_each_node(n_nodes, *sizes, "--ntasks-per-node=1")
        port = int(variables.get("MASTER_PORT") or _FIRST_PORT + int(variables["SLURM_JOB_ID"]) % _N_PORTS)
        return Place(int(variables["SLURM_NODEID"]), variables.get("MASTER_ADDR") or _first_slurm_node(), port)
    raise UserError(
        f"The recipe is for {n_nodes} nodes, and this command was not started by srun or torchrun. "
        "Use `spa-rl submit`, or set NODE_RANK, MASTER_ADDR and MASTER_PORT on each node. "
        "To run on this machine alone, set hardware.nodes=1 hardware.rollout_nodes=0."
    )


def _require_one_on_each_node(wanted: int, n_nodes: int, n_processes: int, flag: str) -> None:
    if n_nodes != wanted:
        raise UserError(
            f"hardware.nodes is {wanted}, and the command was started on {n_nodes} node(s). Make the two numbers equal."
        )
    if n_processes != n_nodes:
        raise UserError(f"Start the command once on each node, with {flag}. It starts a rank for each GPU itself.")


def _first_slurm_node() -> str:
    """A node's name in Slurm need not be known to DNS, so its address is asked for."""
    try:
        name = _ask_slurm("hostnames", os.environ["SLURM_STEP_NODELIST"]).split()[0]
        return re.findall(r"\bNodeAddr=(\S+)", _ask_slurm("node", name))[0]
    except (OSError, subprocess.CalledProcessError, IndexError) as error:
        raise UserError(f"scontrol did not give the address of the first node ({error}). Set MASTER_ADDR.") from error


def _ask_slurm(*words: str) -> str:
    return subprocess.run(["scontrol", "show", *words], capture_output=True, text=True, check=True).stdout


def own_address_toward(host: str) -> str:
    """Return the address from which this node reaches the host. Connecting a UDP socket sends nothing."""
    family, *_, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def interface_toward(host: str) -> str:
    address = own_address_toward(host)
    if ipaddress.ip_address(address).is_loopback:
        address = "127.0.0.1"
    return next(name for name, own in psutil.net_if_addrs().items() if any(one.address == address for one in own))
