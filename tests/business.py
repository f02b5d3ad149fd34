"""Simulated business logs whose true values are known: money, heavy tails, blanks and fixed rules.

A rule is a function from a DataFrame of features to each row's action. Each business has the
`usual` rule, around which its logs explore, and a `good` one that was written knowing the truth.
"""

import numpy as np
import pandas as pd


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def blanked(rng, values, share):
    return np.where(rng.random(len(values)) < share, np.nan, values)


class Business:
    """A subclass gives `start`, `shown`, `step`, `is_fixed`, `usual` and `good`."""

    actions, horizon, exploring = (), 1, 0.3

    def logs(self, seed, customers=10_000):
        """A table with its rows in order of time, and so not of customers."""
        return self._play(None, seed, customers)

    def value(self, rule=None, customers=100_000, outcome="reward"):
        """A rule's mean outcome for a customer; by default the logging policy's."""
        return self._play(rule, 10**6, customers)[outcome].sum() / customers

    @property
    def columns(self):
        return {"episode": "customer", "step": "month", "metrics": "cost"}

    def _play(self, rule, seed, customers):
        rng, logger = (np.random.default_rng([seed, i]) for i in range(2))
        hidden, is_on, tables = self.start(rng, customers), np.ones(customers, bool), []
        for month in range(self.horizon):
            seen = self.shown(hidden, month)
            action, propensity = self._logged(logger, seen) if rule is None else (rule(seen), 1.0)
            reward, cost, ends = self.step(rng, hidden, action := np.asarray(action))
            ends = ends | (month == self.horizon - 1)
            row = seen.assign(action=action, propensity=propensity, reward=reward, cost=cost)
            row = row.assign(customer=np.arange(customers), month=month, terminated=ends)
            tables.append(row[is_on])
            is_on = is_on & ~ends
        return pd.concat(tables, ignore_index=True)

    def _logged(self, rng, seen):
        usual, chance = self.usual(seen), np.where(self.is_fixed(seen), 0, self.exploring)
        drawn = rng.choice(self.actions, len(seen))
        action = np.where(rng.random(len(seen)) < chance, drawn, usual)
        return action, chance / len(self.actions) + (1 - chance) * (action == usual)


class Retention(Business):
    """Six months of offers. A discount keeps the unhappy, a call sells to the rich, mail tires."""

    actions, horizon = ("call", "discount", "mail", "none"), 6

    def start(self, rng, count):
        spend, mood = rng.lognormal(3.3, 0.7, count), rng.normal(0, 1, count)
        return {
            "spend": spend,
            "mood": mood,
            "mails": np.zeros(count),
            "vip": spend > 90,
            "age": blanked(rng, rng.uniform(18, 80, count), 0.2),
            "answers": rng.random(count) > 0.25,
            "region": rng.choice(["north", "south", "east", "west"], count),
        }

    def shown(self, hidden, month):
        survey = np.where(hidden["answers"], hidden["mood"], np.nan)
        known = {name: hidden[name] for name in ("spend", "mails", "vip", "age", "region")}
        return pd.DataFrame(known | {"survey": survey, "months_left": self.horizon - month})

    def step(self, rng, hidden, action):
        spend, count = hidden["spend"], len(action)
        call, discount, mail = (action == name for name in self.actions[:3])
        lift = 1 + 0.3 * call + 0.15 * mail * (hidden["mails"] < 2) + 0.05 * discount
        lift = lift * np.where(hidden["vip"] & ~call, 0.3, 1)
        cost = 9.0 * call + 0.2 * spend * discount + 1.0 * mail
        margin = spend * lift * rng.lognormal(-0.18, 0.6, count) - cost
        hidden["mails"] = hidden["mails"] + mail
        risk = sigmoid(-2.2 - 1.2 * hidden["mood"] + 0.3 * mail * hidden["mails"] - 2 * discount)
        hidden["mood"] = 0.9 * hidden["mood"] + 0.3 * rng.normal(0, 1, count)
        return margin, cost, rng.random(count) < risk

    def is_fixed(self, seen):
        return seen.vip

    def usual(self, seen):
        return np.where(seen.vip, "call", np.where(seen.age < 50, "mail", "none"))

    def good(self, seen, unhappy=0.1, months=2, rich=30, mails=0):
        is_leaving = (seen.survey.fillna(0) < unhappy) & (seen.months_left > months)
        choices = [seen.vip, is_leaving, seen.spend > rich, seen.mails < mails]
        return np.select(choices, ["call", "discount", "call", "mail"], "none")


class Pricing(Business):
    """One price for each visit. Those who hide their income are rich, and contracts fix a price."""

    actions = (4.99, 9.99, 14.99, 19.99)

    def start(self, rng, count):
        wealth, device = rng.normal(0, 1, count), rng.choice(["phone", "laptop", "tablet"], count)
        hides = rng.random(count) < sigmoid(2 * wealth - 2.5)
        return {
            "worth": 10 * np.exp(0.45 * wealth + 0.25 * (device == "laptop")),
            "income": np.where(hides, np.nan, 40_000 * np.exp(0.8 * wealth)),
            "device": device,
            "visits": rng.pareto(1.5, count).round(),
            "contract": rng.random(count) < 0.1,
        }

    def shown(self, hidden, month):
        return pd.DataFrame({name: x for name, x in hidden.items() if name != "worth"})

    def step(self, rng, hidden, price):
        buys = rng.random(len(price)) < sigmoid(5 * np.log(hidden["worth"] / price))
        buys = np.where(hidden["contract"], price == 9.99, buys)
        units = buys * np.ceil(rng.lognormal(0.3, 0.8, len(price)))
        return units * (price - 2), 2 * units, np.ones(len(price), bool)

    def is_fixed(self, seen):
        return seen.contract

    def usual(self, seen):
        return np.where(seen.contract, 9.99, np.where(seen.device == "phone", 4.99, 14.99))

    def good(self, seen):
        income = seen.income.fillna(110_000) * np.where(seen.device == "laptop", 1.55, 1)
        choices = [seen.contract, income < 27_000, income < 95_000, income < 180_000]
        return np.select(choices, [9.99, 4.99, 9.99, 14.99], 19.99)


class Collections(Business):
    """Five tries at a debt. Agents cost money, settling forgives some, small debts get post."""

    actions, horizon = ("agent", "letter", "settle", "wait"), 5

    def start(self, rng, count):
        means = rng.normal(0, 1, count)
        return {
            "debt": rng.lognormal(5.5, 0.9, count),
            "means": means,
            "score": blanked(rng, 600 + 80 * means + 25 * rng.normal(0, 1, count), 0.3),
            "product": rng.choice(["card", "loan", "phone"], count),
            "contacts": np.zeros(count),
        }

    def shown(self, hidden, month):
        known = {name: x for name, x in hidden.items() if name != "means"}
        return pd.DataFrame(known | {"tries_left": self.horizon - month})

    def step(self, rng, hidden, action):
        agent, letter, settle = (action == name for name in self.actions[:3])
        means, fresh = hidden["means"], 0.8 ** hidden["contacts"]
        push = fresh * (1.4 * agent + 0.4 * letter) + settle * np.where(means < 0, 2.4, 0.8)
        pays = rng.random(len(action)) < sigmoid(-2.4 + 0.9 * means + push)
        hidden["contacts"] = hidden["contacts"] + (agent | letter)
        cost = 25.0 * agent + 2.0 * letter + 3.0 * settle
        return pays * hidden["debt"] * np.where(settle, 0.6, 1) - cost, cost, pays

    def is_fixed(self, seen):
        return seen.debt < 70

    def usual(self, seen):
        return np.where((seen.debt >= 70) & (seen["product"] == "loan"), "agent", "letter")

    def good(self, seen):
        is_hopeless = (seen.score < 560) | (seen.tries_left <= np.where(seen.score > 620, 0, 2))
        choices = [seen.debt < 70, is_hopeless, seen.debt > 200]
        return np.select(choices, ["letter", "settle", "agent"], "letter")


class Campaign(Business):
    """One offer for each customer. The dearer ones earn more, and pay best among the loyal."""

    actions, exploring = ("coupon", "gift", "none", "visit"), 0.6
    costs = np.array([5.0, 15.0, 0.0, 40.0])

    def start(self, rng, count):
        known = {"spend": rng.lognormal(4, 0.5, count), "loyalty": rng.uniform(-1, 1, count)}
        return known | {"age": blanked(rng, rng.uniform(18, 80, count), 0.2)}

    def shown(self, hidden, month):
        return pd.DataFrame(hidden)

    def margins(self, seen):
        """What each action is expected to earn, after its cost."""
        loyalty, is_young = seen.loyalty, seen.age < 40
        lifts = [0.15 + 0.25 * is_young, 0.6 + 0.4 * loyalty, 0 * loyalty, 1.2 + loyalty]
        return seen.spend.to_numpy()[:, None] * (1 + np.stack(lifts, axis=1)) - self.costs

    def step(self, rng, hidden, action):
        index, count = np.searchsorted(self.actions, action), len(action)
        margin = self.margins(pd.DataFrame(hidden))[np.arange(count), index]
        return margin * rng.lognormal(-0.045, 0.3, count), self.costs[index], np.ones(count, bool)

    def is_fixed(self, seen):
        return np.zeros(len(seen), bool)

    def usual(self, seen):
        return np.where(seen.spend > 60, "gift", "coupon")

    def good(self, seen, price=0):
        """The best policy of all, among those that cost no more than it does."""
        return np.array(self.actions)[np.argmax(self.margins(seen) - price * self.costs, axis=1)]


class Noise(Retention):
    """The same customers and logs, where no action changes anything."""

    def step(self, rng, hidden, action):
        return super().step(rng, hidden | {"vip": False}, np.full(len(action), "none"))


class Shop:
    """One item is shown to each visitor, at random, and is seldom clicked.

    A click's logit is bilinear in the visitor's and the item's features; or with `is_linear` off,
    it peaks where an item's size and style fit the visitor, which no bilinear model can tell.
    """

    def __init__(self, items=100, is_linear=True, seed=0):
        rng, self.is_linear = np.random.default_rng([seed, 2]), is_linear
        self._features, self._mixing = rng.normal(0, 1, (items, 5)), rng.normal(0, 0.13, (6, 5))
        self.items = pd.DataFrame(self._features).add_prefix("e").assign(item=np.arange(items))

    def visitors(self, seed, count):
        return pd.DataFrame(np.random.default_rng([seed, 3]).normal(0, 1, (count, 6))).add_prefix(
            "x"
        )

    def chances(self, visitors, item=None):
        """Each item's chance of a click in each row, or one item's."""
        x = visitors.filter(like="x").to_numpy()[:, None]
        e = self._features[None] if item is None else self._features[item][:, None]
        if self.is_linear:
            return sigmoid(-3.2 + np.einsum("...i,...i", x @ self._mixing, e))
        size, style = np.abs(x[..., 0]) - np.abs(e[..., 0]), x[..., 1] * x[..., 2] * e[..., 1] > 0
        return 0.01 + 0.2 * np.exp(-4 * size**2) * style

    def logs(self, seed, rows=30_000, shown=None):
        """Only the first `shown` items are ever logged."""
        rng, table = np.random.default_rng([seed, 4]), self.visitors(seed, rows)
        item = rng.integers(count := shown or len(self.items), size=rows)
        clicks = rng.random(rows) < self.chances(table, item)[:, 0]
        return table.assign(item=item, propensity=1 / count, reward=clicks.astype(int))


BUSINESSES = {"retention": Retention(), "pricing": Pricing(), "collections": Collections()}
