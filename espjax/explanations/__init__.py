"""Why an agent prefers an action, and whether its reasons come true.

Playing an agent:

    rollouts     the one compiled program that plays an agent, and how much of it we can afford
    explainer    a run together with the features in which it is explained
    episode      whole episodes: one recorded, or a sample of many
    trials       several actions played out from the same states, with common random numbers
    ranking      what the agent chooses, and which actions to compare with that
    weights      what a unit of each feature is worth, according to the rewards
    sensors      how observations follow from states
    performance  its return, beside random and constant play

One decision:

    requests     checks on the observations, states and actions that a user gives
    evidence     means and standard errors of the trials, and the verdict on a belief
    answers      filling in an explanation: first the agent's beliefs, then the measurements
    explanation  the arrays that users get, for one decision or a batch
    table        one decision as rows of plain numbers; `sentences` puts those into words
    review       explaining the steps of an episode

What users ask:

    decision        `espjax.explain`
    counterfactual  `espjax.counterfactual`
    summary         `espjax.summarize`, with `tree` and `situations`
    comparison      `espjax.compare`
    audit           `espjax.audit`, with `scores` and `findings`
"""
