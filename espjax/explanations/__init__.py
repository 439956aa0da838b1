"""Why an agent prefers an action, and whether its reasons come true.

Each module builds on those in the rows above it.

    rollouts     the one compiled program that plays an agent, and how much of it we can afford
    explainer    a run together with the features in which it is explained
    requests     checks on the observations, states and actions that a user gives
    episode      whole episodes: one recorded, or samples of many
    trials       several actions played out from the same states, with common random numbers
    evidence     means and standard errors of the trials, and the verdict on a belief
    ranking      how the agent ranks the actions, and which ones to compare
    weights      what a unit of each feature is worth, according to the rewards
    table        one decision as rows of plain numbers, and as a printed table
    sentences    the same decision in words
    explanation  the arrays that users get, for one decision or a batch
    answers      filling in an explanation: first the agent's beliefs, then the measurements
    review       explaining the steps of an episode
    decision     `espjax.explain`
    scores, findings, audit    `espjax.audit`
"""
