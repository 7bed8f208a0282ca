import { constants } from 'node:os';
import { getSystemErrorMap, getSystemErrorName } from 'node:util';

/** An errno of the C library, as Node's own errors have it: `{ code: 'ENOSPC', errno: -28 }`. */
export function describeErrno(number: number): { code: string; errno: number } {
  if (process.platform !== 'win32') return { code: getSystemErrorName(-number), errno: -number };
  // On Windows Node has numbers of its own, and only the names agree.
  const code = Object.entries(constants.errno).find(([, each]) => each === number)?.[0] ?? 'EIO';
  const errno = [...getSystemErrorMap()].find(([, [name]]) => name === code)?.[0] ?? -number;
  return { code, errno };
}
