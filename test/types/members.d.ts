// For the snapshot in members.txt, which test/types.test.ts makes.

/** Kinds of value whose members are not ours. */
type BuiltIn =
  | string
  | readonly unknown[]
  | ReadonlyMap<unknown, unknown>
  | ArrayBufferLike
  | ArrayBufferView
  | ((...args: never) => unknown)
  | { readonly href: string }
  | { readonly url: string };

type Keys<T> = T extends BuiltIn
  ? never
  : T extends object
    ? string extends keyof T
      ? never
      : keyof T & string
    : never;

/** A function's last parameter, which holds its options if it has any. */
export type LastOf<F> = F extends (...args: infer Args) => unknown
  ? Required<Args> extends [...unknown[], infer Last]
    ? Last
    : never
  : never;

/** The values of a union of strings, or else the keys of an object. A dot before each hides any alias. */
export function members<
  T,
>(): `.${[T] extends [string] ? (string extends T ? never : T) : Keys<T>}`[];
