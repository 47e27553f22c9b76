"""What `torchrun` tells a rank through its environment."""


def rank_variables(ranks_per_node: int, nodes: int = 1, rank: int = 0) -> dict[str, str]:
    numbers = {
        **dict.fromkeys(("RANK", "ROLE_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), ranks_per_node * nodes),
        "LOCAL_RANK": rank % ranks_per_node,
        "LOCAL_WORLD_SIZE": ranks_per_node,
        "GROUP_RANK": rank // ranks_per_node,
        "GROUP_WORLD_SIZE": nodes,
        "MASTER_PORT": 29500,
    }
    return {name: str(number) for name, number in numbers.items()} | {"MASTER_ADDR": "127.0.0.1"}
