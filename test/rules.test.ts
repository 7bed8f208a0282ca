// The indexed path rules against rules that are tried one by one.
import fc from 'fast-check';
import { restore, save } from 'tensorkeep';
import { expect, test } from 'vitest';
import { formatPath, leftOut } from '../dist/lib/tree/node.js';
import { walkEveryPath } from '../dist/lib/tree/paths.js';
import { castTrees } from '../dist/lib/tree/reshape/cast.js';
import { textOfKey } from '../dist/lib/tree/reshape/pattern.js';
import { renameTree } from '../dist/lib/tree/reshape/rename.js';
import { Selection } from '../dist/lib/tree/reshape/select.js';
import { expectSame } from './support/data.js';
import { freshPath } from './support/files.js';
import * as reference from './support/reference-rules.js';

const settings = { numRuns: 3000, seed: Number(process.env.TEST_SEED ?? 1) };

// Few different keys, so that rules match, chain and collide often.
const key = fc.constantFrom('a', 'b', 'c', 'ab', '0', '1', 'a.b', 'c.0');
const leaf = fc.record({ dtype: fc.constantFrom('float32', 'int32'), index: fc.nat() });
function subtree(depth: number) {
  const array = leaf.map((own) => ({ type: 'array', kind: 'Tensor', shape: [1], ...own }));
  return depth === 0 ? array : fc.oneof(array, container(depth), container(depth));
}
function container(depth: number) {
  const child = subtree(depth - 1);
  const keyed = (kind, keys) =>
    fc
      .uniqueArray(fc.tuple(keys, child), { selector: ([one]) => one, maxLength: 4 })
      .map((entries) => ({
        type: 'keyed',
        kind,
        keys: entries.map(([one]) => one),
        children: entries.map(([, one]) => one),
      }));
  return fc.oneof(
    keyed('Object', key),
    keyed('Object', key).map((node) => ({ type: 'instance', name: 'Model', child: node })),
    keyed(
      'Map',
      key.map((one) => (one === '1' ? 1 : one)),
    ),
    fc
      .array(child, { maxLength: 3 })
      .map((children) => ({ type: 'list', kind: 'Array', children })),
  );
}
const tree = container(3);

const exact = ['a', 'b', 'c', '0', '[0]', '[1]', '["a.b"]'];
const steps = (...choices) => fc.array(fc.constantFrom(...choices), { maxLength: 3 });
const spell = (some) => some.join('.').replaceAll('.[', '[');
const patternSteps = steps(...exact, '*', '*', '**', 'a*', '*b', '*a*', '[*]');
const pattern = patternSteps.map(spell);
const renaming = fc
  .array(fc.tuple(patternSteps, steps(...exact, 'x', 'y', '*', '**', '[*]', 'x*')), {
    maxLength: 5,
  })
  .map((rules) =>
    Object.fromEntries(
      rules.map(([from, to]) => {
        let spare = from.filter((step) => step.includes('*')).length;
        return [spell(from), spell(to.filter((step) => !step.includes('*') || spare-- > 0))];
      }),
    ),
  );

function leavesOf(root) {
  const leaves = [];
  walkEveryPath(
    root,
    (node, keys) => node.type === 'array' && leaves.push({ node, keys: [...keys] }),
  );
  return leaves;
}

function outcomeOf(work) {
  try {
    return work();
  } catch (error) {
    const [reason] = /two things to hold|\S* in \w+ names nothing/.exec(error.message) ?? [];
    if (reason === undefined) throw error;
    return reason;
  }
}

const firstUnused = (patterns, leaves) =>
  patterns.find((one) => !leaves.some(({ keys }) => reference.match(one, keys)));

test('select takes what some rule names and none excludes, and reports the first unused rule', () => {
  const rules = fc.array(fc.tuple(fc.constantFrom('', '', '!'), pattern), { minLength: 1 });
  fc.assert(
    fc.property(tree, rules, (root, rules) => {
      const selection = new Selection(rules.map((rule) => rule.join('')));
      const leaves = leavesOf(root);
      for (const { keys } of leaves) {
        const signs = rules.filter(([, one]) => reference.match(one, keys)).map(([sign]) => sign);
        const isNamed = signs.length > 0 || rules.every(([sign]) => sign === '!');
        expect(selection.takes(keys), formatPath(keys)).toBe(isNamed && !signs.includes('!'));
      }
      const unused = firstUnused(
        rules.map(([, one]) => one),
        leaves,
      );
      expect(outcomeOf(() => selection.checkUsed(root))).toBe(
        unused === undefined ? undefined : `${unused} in select names nothing`,
      );
    }),
    settings,
  );
});

test('cast goes by the first rule that is of the family or spells the path out', () => {
  const dtype = fc.constantFrom('float16', 'float64', 'int8', 'int64');
  fc.assert(
    fc.property(tree, fc.dictionary(pattern, dtype, { maxKeys: 3 }), (root, cast) => {
      const leaves = leavesOf(root);
      const unused = firstUnused(Object.keys(cast).filter(Boolean), leaves);
      const dtypes = leaves.map(({ node, keys }) => {
        const rule = Object.entries(cast).find(([one, to]) => {
          const match = reference.match(one, keys);
          const isSpeltOut = match?.left.length === 0 && !one.includes('*');
          return match && (isSpeltOut || to[0] === node.dtype[0]);
        });
        return rule?.[1] ?? node.dtype;
      });
      expect(
        outcomeOf(() => leavesOf(castTrees([root], cast)[0]).map(({ node }) => node.dtype)),
      ).toEqual(unused ? `${unused} in cast names nothing` : dtypes);
    }),
    settings,
  );
});

test('rename gives the keys, order, containers and errors of one rule after another', () => {
  fc.assert(
    fc.property(tree, renaming, fc.nat(3), (root, rules, strictness) => {
      const mustMatch = strictness === 3;
      expect(outcomeOf(() => renameTree(root, rules, mustMatch))).toEqual(
        outcomeOf(() => reference.rename(root, rules, mustMatch)),
      );
    }),
    settings,
  );
});

test('rename after select gives each selected tensor the same path', () => {
  const pathsOf = (root) =>
    new Set(leavesOf(root).map(({ node, keys }) => `${keys.map(textOfKey)} ${node.index}`));
  fc.assert(
    fc.property(tree, pattern, renaming, (root, excluded, rules) => {
      const selected = new Selection(`!${excluded}`).apply(root);
      const expected = outcomeOf(() => reference.rename(selected, rules, false));
      fc.pre(selected !== leftOut && typeof expected !== 'string');
      expect(pathsOf(renameTree(selected, rules, false))).toEqual(pathsOf(expected));
    }),
    settings,
  );
});

test('what select leaves out stays so through a rename, and its path is free', async () => {
  const [one, two, own] = [1, 2, 9].map((number) => Float32Array.of(number));
  const { path } = await save(freshPath(), { model: { a: one, b: two }, other: { b: two, c: 3 } });
  const into = { a: new Float32Array(1), b: own, other: 0 };
  const options = { into, select: 'model.a', rename: { model: '' } };
  expectSame(await restore(path, options), { a: one, b: own, other: 0 });
  expectSame(await restore(path, { select: '!other.b', rename: { 'model.a': 'other.b' } }), {
    model: { b: two },
    other: { b: one, c: 3 },
  });
});
