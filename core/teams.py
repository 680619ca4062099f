"""Teams' names. Every user and every job is in a team, even without a name for it."""


def own_team(user: str) -> str:
    """The team of one user alone. No certificate's team can have such a name."""
    return f"user/{user}"


def team_or_own(team: str, user: str) -> str:
    return team or own_team(user)
